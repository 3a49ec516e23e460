// What the browser keeps between visits.

const PREFIX = "lmkiln.";
let forgotten = false; // a reply that is still coming must not be saved again

// Storage may be full, or be refused to the page. It then works on, and says that nothing is kept.
function guarded(act) {
  try {
    return act();
  } catch {
    document.querySelector("#kept").textContent = "This browser is not keeping what you type: its storage is full or off.";
  }
}

export const recall = (name) => guarded(() => JSON.parse(localStorage.getItem(PREFIX + name))) ?? undefined;
export const keep = (name, value) => forgotten || guarded(() => localStorage.setItem(PREFIX + name, JSON.stringify(value ?? null)));

// For what another tab of this page keeps.
export const onChange = (name, act) => addEventListener("storage", ({ key }) => key === PREFIX + name && act());

// The API key lasts only as long as the tab.
let key = guarded(() => sessionStorage.getItem("key"));
export const apiKey = () => key;

export function keepApiKey(given) {
  key = given;
  guarded(() => sessionStorage.setItem("key", given));
}

export function forgetAll() {
  forgotten = true;
  guarded(() => {
    for (const name of Object.keys(localStorage)) if (name.startsWith(PREFIX)) localStorage.removeItem(name);
    sessionStorage.removeItem("key");
  });
}
