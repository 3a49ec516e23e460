// The row of tabs.

import { dismiss, find } from "./forms.js";
import { element } from "./inspect.js";
import { keep, recall } from "./store.js";

// Each view has the `id` of its section, a `name`, and perhaps something to do `onOpen`.
export function showTabs(views) {
  const tabs = views.map(({ id, name }, index) => {
    const tab = element("button", { role: "tab", id: `${id}-tab`, onclick: () => choose(index) }, name);
    tab.setAttribute("aria-controls", id);
    find(`#${id}`).setAttribute("aria-labelledby", tab.id);
    tab.onkeydown = (event) => {
      const step = { ArrowLeft: views.length - 1, ArrowRight: 1 }[event.key];
      if (step) choose((index + step) % views.length).focus();
    };
    return tab;
  });

  function open(chosen) {
    tabs.forEach((tab, index) => ([tab.ariaSelected, tab.tabIndex] = [index === chosen, index === chosen ? 0 : -1]));
    for (const panel of document.querySelectorAll("[role=tabpanel]")) panel.hidden = panel.id !== views[chosen].id;
    views[chosen].onOpen?.();
  }

  function choose(chosen) {
    dismiss();
    open(chosen);
    keep("tab", views[chosen].id);
    return tabs[chosen];
  }

  find("nav").replaceChildren(...tabs);
  find("nav").hidden = views.length < 2;
  open(Math.max(0, views.findIndex(({ id }) => id === recall("tab"))));
}
