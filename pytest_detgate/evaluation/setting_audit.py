"""The check that each setting for `predict()` has an effect: on its own model or, if run-wide, on any model."""

from collections.abc import Callable, Iterable, Iterator

import msgspec

from ..errors import DetgateError
from ..settings import PredictSetting, Settings
from ..structures.predictions import DetectorInfo
from .resolved_model import ResolvedModel

_NOT_ULTRALYTICS = "is not an Ultralytics model. Remove the setting, and apply it in the code that runs the model."
_REPLACED = "has its own predict_args, which replace the run's. Add the argument there, or remove the setting."


class SettingUsage(msgspec.Struct):
    """The run-wide settings that some model applied, and the error message for each that some model ignored."""

    applied: set[str] = set()
    ignored: dict[str, str] = {}


class SettingAudit:
    """Raise for an ignored setting, or record it if another model in the run could still apply it."""

    def __init__(self, run_settings: Settings, has_several_models: Callable[[], bool] = lambda: False) -> None:
        self._usage = SettingUsage()
        self._run_wide, self._has_several_models = run_settings.list_predict_settings(), has_several_models

    def validate(self, model: ResolvedModel, label: str, info: DetectorInfo) -> list[tuple[PredictSetting, str]]:
        """Return each ignored setting with its message, but raise if no other model could apply one of them."""
        own_names, ignored = model.own_settings, find_ignored_settings(model.settings, info)
        entries = [(setting, reason, setting.name in own_names) for setting, reason in ignored]
        if "predict_args" in own_names:
            arguments = {setting.argument for setting in model.settings.list_predict_settings()}
            replaced = [setting for setting in self._run_wide if setting.name == "predict_args"]
            entries += [(setting, _REPLACED, False) for setting in replaced if setting.argument not in arguments]
        messages, errors = [], []
        for setting, reason, is_own in entries:
            message = f"{setting.format(is_own)} would be ignored: {label} {reason}"
            messages.append((setting, message))
            if is_own or not self._has_several_models():
                errors.append(message)
        if errors:
            raise DetgateError("\n".join(errors))
        return messages

    def record(self, model: ResolvedModel, label: str, info: DetectorInfo) -> None:
        """Validate and record a finished evaluation. Some ignored settings show only once the model has run."""
        messages, settings = self.validate(model, label, info), model.settings.list_predict_settings()
        for setting in self._run_wide:
            if message := next((message for ignored, message in messages if ignored == setting), None):
                self._usage.ignored.setdefault(setting.format(), message)
            elif setting in settings:
                self._usage.applied.add(setting.format())

    def pop_usage(self) -> SettingUsage:
        usage, self._usage = self._usage, SettingUsage()
        return usage


def find_ignored_settings(settings: Settings, info: DetectorInfo) -> Iterator[tuple[PredictSetting, str]]:
    """Yield each of `settings` that the detector ignores, with the reason."""
    for setting in settings.list_predict_settings():
        reason = _NOT_ULTRALYTICS if info.ignored_arguments is None else info.ignored_arguments.get(setting.argument)
        if reason:
            yield setting, reason


def list_unapplied_errors(usages: Iterable[SettingUsage]) -> list[str]:
    """Return an error message for each run-wide setting that one model ignored and no other applied."""
    applied, ignored = set[str](), dict[str, str]()
    for usage in usages:
        applied |= usage.applied
        ignored = usage.ignored | ignored
    hint = "No other model in this run applies it. If it is meant for one that did not run, set it on that Model."
    return [f"{message} {hint}" for setting, message in ignored.items() if setting not in applied]
