"""A variant's plan: the study's own, with the variant's changes and nothing else."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lmkiln.core.presets import make_spec
from lmkiln.core.spec import Spec
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.errors import UserError, validated
from lmkiln.nn.plugins import load_plugin, with_plugin
from lmkiln.study.design import Design, Subject
from lmkiln.study.variant import Variant
from lmkiln.system import storage
from lmkiln.training.optimizer import with_optimizer
from lmkiln.training.plan import RunPlan
from lmkiln.training.planner import Planner
from lmkiln.training.settings import TrainSettings

_SET_BY_TASKS = {"causal", "tied", "dropout", "classes"}  # for an encoder


def _spec(design: Design, subject: Subject, variant: Variant, planner: Planner) -> Spec:
    common = design.manifest and design.manifest.model
    if subject.base and common:
        if variant.preset:
            raise UserError(f"With --from, the preset is that model's own. Leave it out of the variant {variant.name}.")
        replace(planner, model=variant.model).spec(0, subject.base.tokenizer)  # refuses what cannot change
        return common.replace(**variant.model)
    kept = common.model_dump(include=_SET_BY_TASKS) if common and not common.causal else {}
    spec = make_spec(variant.preset or design.preset, **design.model | kept | variant.model)
    if not (spec.causal or kept):
        raise UserError(f"The variant {variant.name} is not causal, so it would see the tokens that it predicts.")
    return spec


def plan_variant(design: Design, subject: Subject, variant: Variant, tokenizer: Tokenizer) -> RunPlan:
    """For its first seed. `tokenizer` is the study's."""
    task, base, _ = subject
    lora = (design.lora if variant.lora is None else variant.lora) or None
    if lora and base is None:
        raise UserError(f"The variant {variant.name} has lora, which needs --from MODEL to adapt.")
    plugin = load_plugin(variant.plugin, variant.plugin_settings)
    own = validated(TrainSettings, variant.train, "train").model_dump(include=set(variant.train))
    given = with_optimizer({"short_start": False} | design.train | own, plugin)
    planner = Planner(
        design.machine,
        given.get("seconds"),
        variant.preset or design.preset,
        design.model,
        given,
        base=base,
        lora=lora,
        tokenizer=base.tokenizer if base else tokenizer,
        asked=design.asked,
        data_share=design.data.share,
    )
    spec, common = _spec(design, subject, variant, planner), _spec(design, subject, Variant(name="common"), planner)
    length = given.get("sequence_length") or design.sequence_length or spec.context
    length = min(length, spec.context) if spec.causal and "sequence_length" not in given else length
    tokens = design.train["batch_size"] * (
        design.train.get("sequence_length") or design.sequence_length or common.context
    )
    given["batch_size"] = own.get("batch_size") or max(1, round(tokens / length))
    if given.get("steps") and "steps" not in own:  # equal tokens, whatever a variant's batch is
        given["steps"] = max(1, round(given["steps"] * tokens / (given["batch_size"] * length)))
    # The rule sees the common architecture, so that no variant gets other rates or regularisation by accident.
    seen = (design.model if base else common.model_dump(exclude={"classes"})) | {"context": spec.context}
    plan = task.plan(replace(planner, model=seen))

    manifest = plan.manifest if design.manifest is None or design.task == "text" else design.manifest
    manifest = manifest.model_copy(update={"model": with_plugin(spec, plugin, base is not None)})
    fixed = {"steps": given.get("steps"), "sequence_length": length, "keep": "last"}
    settings = plan.settings.model_copy(update=fixed | {"early_stop": False, "beat_base": False})
    data = design.data.model_copy(update={"longest": plan.data.longest})
    if spec.vocab_size != common.vocab_size:
        fresh = replace(planner, model=design.model | {"vocab_size": spec.vocab_size}, tokenizer=None)
        tokenizer = task.plan(fresh).tokenizer
        manifest = manifest.model_copy(update={"special_tokens": tokenizer.special_tokens})
    return planner.plan(task, manifest, tokenizer, settings, data).replace(
        sources={"base": design.base} if design.base else {}, plugin_settings=plugin.settings if plugin else {}
    )


def plan_run(plan: RunPlan, seed: int, rate: float, share: float, frozen: bool) -> RunPlan:
    """With so much added to the seed, at `rate` times the learning rates and `share` of the budget."""
    settings = plan.settings
    changes: dict[str, Any] = {
        "seed": settings.seed + seed,
        "steps": settings.steps and max(1, round(settings.steps * share)),
        "seconds": settings.seconds and settings.seconds * share,
        "lr": settings.lr * rate,
        "adam_lr": settings.adam_lr * rate,
        "freeze_layers": settings.freeze_layers or frozen,
    }
    tokens = max(1, round(plan.planned_tokens * share))
    return plan.replace(settings=settings.model_copy(update=changes), planned_tokens=tokens)


def tokenizer_file(folder: Path, plan: RunPlan, common: Tokenizer) -> Path:
    """One for each vocabulary. It is written once, so that all runs have the same."""
    path = folder / ("tokenizer.json" if plan.tokenizer is common else f"tokenizer-{plan.spec.vocab_size}.json")
    if not path.exists():
        storage.write_text(path, plan.tokenizer.to_json())
    return path
