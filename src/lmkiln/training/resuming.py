"""Whether a run can be picked up where it was saved."""

import logging

from lmkiln.core import checkpoint
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.errors import UserError
from lmkiln.training.config import RunConfig
from lmkiln.training.plan import RunPlan
from lmkiln.training.state import RESUME, RunFolder
from lmkiln.training.tasks import LANGUAGE_MODELLING

log = logging.getLogger(__name__)


def saved_plan(folder: RunFolder, config: RunConfig, fingerprint: str, sources: dict[str, str]) -> RunPlan | None:
    """That of the run to go on with, or None to start afresh."""
    if not config.resume or not (folder.path / checkpoint.MANIFEST).exists():
        return None
    manifest = checkpoint.read_manifest(folder.path)
    if manifest.training is None:
        raise UserError(
            f"{folder.path} was not made by `train`, so it cannot be resumed. Train on from it with --from."
        )
    if manifest.training.get("result") is None and not folder.resumable:
        if (folder.path / checkpoint.METRICS).exists():  # it is saved after the state
            raise UserError(
                f"{folder.path} has lost its {RESUME}, so it cannot be resumed. Train on from it with --from."
            )
        log.info("Nothing was saved to resume from, so the run starts afresh.")
        return None
    plan = RunPlan.from_stored(
        manifest, Tokenizer.from_file(folder.path / checkpoint.TOKENIZER, manifest.special_tokens)
    )
    if plan.fingerprint != fingerprint:
        raise UserError(
            f"The data is not what the run in {folder.path} began with. "
            "Give the same files, --val and columns, or start a new run with --from."
        )
    resolved = {f"model.{name}": value for name, value in manifest.model.model_dump().items()}
    resolved |= {f"train.{name}": value for name, value in plan.settings.model_dump().items()}
    resolved |= {f"plugin.{name}": value for name, value in plan.plugin_settings.items()}
    resolved |= {"preset": plan.preset, "task": "lm" if plan.task in LANGUAGE_MODELLING else plan.task}
    had = {name: str(value).lower() for name, value in resolved.items()} | plan.asked
    for name, flag in (("base", "--from"), ("plugin", "--plugin")):
        if name in sources and plan.sources.get(name, sources[name]) != sources[name]:
            raise UserError(
                f"The run in {folder.path} began with another {flag} than what {getattr(config, name)} now holds. "
                "Give the same one again, or start a new run with a new --out."
            )
    for name, value in config.asked().items():
        if had.get(name) != value and name not in plan.sources:  # those are known by content, under any name
            raise UserError(
                f"A run goes on with the settings it began with, and this one had {name} {had.get(name, 'unset')}, "
                f"not {value}. Leave that out, or train on from it with --from {folder.path} and a new --out."
            )
    if plan.result is None and "plugin" in plan.sources and config.plugin is None:
        raise UserError(f"This run began with {plan.asked['plugin']}. Name it again with --plugin FILE.")
    if plan.result is None and "base" in plan.asked and config.base is None:
        raise UserError(f"This run went on from {plan.asked['base']}. Give the same --from again.")
    return plan
