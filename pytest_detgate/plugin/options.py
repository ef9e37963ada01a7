"""Command-line flags and ini keys, and the session state that is stored on pytest's config."""

import os
import shlex
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import cast

import pytest
from _pytest.config.findpaths import ConfigValue, load_config_dict_from_file

from ..errors import DetgateError, find_closest_match, format_suggestion
from ..settings import IDENTITY_SETTINGS, REPORT_FORMATS, SETTINGS, Settings
from ..utils.formatting import escape_control_characters

UPDATE_FLAG = "--detgate-update-baseline"
ACCEPT_FLAG = "--detgate-accept"
# Flags that have no ini key, with their help texts.
SWITCHES = {
    UPDATE_FLAG: "record the current detections as the baseline",
    ACCEPT_FLAG: "record the baseline, and let this change pass against detgate_base_ref for the given reason",
    "--detgate-no-cache": "neither read nor write cached detections",
    "--detgate-init": "write a starter test file from the model's metrics",
}
FLAG_BY_SETTING = {name: f"--detgate-{name.replace('_', '-')}" for name in SETTINGS}
_RUN_ONLY_SETTINGS = (*REPORT_FORMATS, "cache_dir", "table")
_SETTING_BY_KEY = {f"detgate_{name}": name for name in SETTINGS}

OPTIONS_KEY: pytest.StashKey[PluginOptions] = pytest.StashKey()
USES_PLUGIN_KEY: pytest.StashKey[bool] = pytest.StashKey()
PREVIOUS_REPORTS_KEY: pytest.StashKey[dict[Path, bytes]] = pytest.StashKey()


class PluginOptions:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.config_directory = config, _get_config_directory(config)
        if config.option.detgate_update_baseline:
            _validate_on_command_line(UPDATE_FLAG, config)
        self.accept_reason = _parse_accept_reason(config)
        self.update_baseline: bool = config.option.detgate_update_baseline or self.accept_reason is not None
        values = {name: getattr(config.option, f"detgate_{name}") for name in SETTINGS}
        self.flag_values = {name: value for name, value in values.items() if value is not None}
        # These flags change the baseline key.
        self.has_data_flag = not self.flag_values.keys().isdisjoint(("data", "split", "geometry"))
        _validate_ini_keys(config._inicfg)
        self._ini_values = _read_ini_values(config._inicfg)
        is_required = "pytest-detgate" in " ".join(config.getini("required_plugins"))
        self.is_configured = bool(self.flag_values or self._ini_values) or is_required
        self.settings = Settings(self._merge_values(), self.config_directory)
        self.tracks_gates = self.update_baseline or self.settings.base_ref is not None
        self.is_plain_update = self.update_baseline and not (self.accept_reason or self.settings.base_ref)
        # Without this run's flags, the commands would record another model or replace another entry.
        command = self.format_command(name for name in self.flag_values if name not in _RUN_ONLY_SETTINGS)
        self.update_command, self.accept_command = f"`{command} {UPDATE_FLAG}`", f'`{command} {ACCEPT_FLAG}="REASON"`'

    def format_command(self, names: Iterable[str]) -> str:
        """Return a pytest command with this run's flags for the settings `names`."""
        lists = {name: value if SETTINGS[name].is_multiline else [value] for name, value in self.flag_values.items()}
        return shlex.join(["pytest", *(f"{FLAG_BY_SETTING[name]}={value}" for name in names for value in lists[name])])

    @property
    def reference_settings(self) -> Settings:
        """The run's settings, but with the model as the config file describes it. Flags change only the candidate."""
        ini_path, values = self.config.inipath, self._ini_values
        if self.config.option.override_ini:
            values = _read_ini_values(load_config_dict_from_file(ini_path) or {}) if ini_path else {}
        names = ("model", *IDENTITY_SETTINGS)
        file_settings = Settings({name: values[name] for name in values if name in names}, self.config_directory)
        return self.settings.replace({name: getattr(file_settings, name) for name in (*names, "is_conf_default")})

    def _merge_values(self) -> dict[str, object]:
        """Return the ini values, overridden by the flags. A model or predictions flag replaces both ini keys."""
        values, sources = dict(self._ini_values), {"model", "predictions"}
        if sources & self.flag_values.keys():
            values = {name: value for name, value in values.items() if name not in sources}
        elif sources <= values.keys():
            raise DetgateError("Both detgate_model and detgate_predictions are set. Remove one, or choose with a flag.")
        for name, value in self.flag_values.items():
            if value == "":  # Usually an unset shell variable.
                raise DetgateError(f"{FLAG_BY_SETTING[name]} is empty. Pass a value, or omit the flag.")
            is_path = SETTINGS[name].is_path
            values[name] = self.config.invocation_params.dir / os.path.expanduser(value) if is_path else value
        return values


def is_xdist_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


def get_collected_items(config: pytest.Config) -> list[pytest.Item]:
    return cast(pytest.Session, config.pluginmanager.get_plugin("session")).items


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("detgate", "object detector gates")
    for name, setting in SETTINGS.items():
        help_text = setting.help + (f" (default: {setting.default})" if setting.default else "")
        implicit_value = {"nargs": "?", "const": "true"} if name == "trust_weights" else {}
        action = "append" if setting.is_multiline else "store"
        metavar = "PATH" if setting.is_path else "VALUE"
        group.addoption(FLAG_BY_SETTING[name], action=action, metavar=metavar, help=help_text, **implicit_value)
        parser.addini(f"detgate_{name}", help_text)
    for flag, help_text in SWITCHES.items():
        if flag == ACCEPT_FLAG:
            group.addoption(flag, metavar="REASON", help=help_text)
        else:
            group.addoption(flag, action="store_true", help=help_text)


def validate_flag_names(arguments: list[str]) -> None:
    valid_flags = [*FLAG_BY_SETTING.values(), *SWITCHES]
    for flag in (str(argument).partition("=")[0] for argument in arguments):
        if flag.startswith("--detgate") and flag not in valid_flags:
            raise pytest.UsageError(f"Unknown flag {flag}. {format_suggestion(flag, valid_flags)}")


def remove_previous_reports(config: pytest.Config) -> None:
    """Delete the previous run's reports, so that this run cannot look passed if it fails early or is killed."""
    namespace, contents = config.known_args_namespace, dict[Path, bytes]()
    is_help_run = any(getattr(namespace, name, None) for name in ("help", "markers", "version"))
    if is_help_run:
        return
    ini_values = _read_ini_values(config._inicfg)  # An invalid setting may prevent creating `PluginOptions`.
    for name in REPORT_FORMATS:
        flag_value = getattr(namespace, f"detgate_{name}", None)
        if path := flag_value or ini_values.get(name):
            from ..reporting.writers import remove_report

            directory = config.invocation_params.dir if flag_value else _get_config_directory(config)
            contents |= remove_report(name, directory / os.path.expanduser(str(path)))
    config.stash[PREVIOUS_REPORTS_KEY] = contents


def restore_previous_reports(config: pytest.Config) -> None:
    for path, content in config.stash.get(PREVIOUS_REPORTS_KEY, {}).items():
        with suppress(OSError), open(path, "xb") as file:  # Another run may have written a newer one.
            file.write(content)


def read_ini_content(filename: str, content: bytes) -> dict[str, object]:
    """Return the settings in the `content` of a config file, whose `filename` determines its syntax."""
    with tempfile.TemporaryDirectory(prefix="detgate-") as directory:
        (path := Path(directory, filename)).write_bytes(content)
        try:
            return _read_ini_values(load_config_dict_from_file(path) or {})
        except pytest.UsageError:
            return {}


def _parse_accept_reason(config: pytest.Config) -> str | None:
    reason: str | None = config.option.detgate_accept
    if reason is None:
        return None
    _validate_on_command_line(ACCEPT_FLAG, config)
    if not reason.strip():
        raise DetgateError(f'{ACCEPT_FLAG} is empty. Pass the reason, as in {ACCEPT_FLAG}="fewer false alarms".')
    return escape_control_characters(" ".join(reason.split()))


def _validate_on_command_line(flag: str, config: pytest.Config) -> None:
    """Raise unless `flag` is among the invocation's own arguments, which rules out every indirect source at once."""
    if any(str(argument).partition("=")[0] == flag for argument in config.invocation_params.args):
        return
    if flag in os.environ.get("PYTEST_ADDOPTS", ""):
        source = "is in PYTEST_ADDOPTS"
    elif flag in " ".join(config.getini("addopts")):
        source = "is in addopts"
    else:
        source = "comes from an argument file, a conftest.py or a plugin"
    raise DetgateError(
        f"{flag} {source}, where it would make every run accept its own results. "
        "Remove it, and pass it on the command line when you accept a model."
    )


def _get_config_directory(config: pytest.Config) -> Path:
    return config.inipath.parent if config.inipath else config.invocation_params.dir


def _read_ini_values(entries: Mapping[str, ConfigValue]) -> dict[str, object]:
    """Return the settings among the raw ini `entries`. `getini` would reject TOML numbers and lists."""
    values = {name: entries[key].value for key, name in _SETTING_BY_KEY.items() if key in entries}
    return {name: value for name, value in values.items() if value != ""}


def _validate_ini_keys(entries: Mapping[str, ConfigValue]) -> None:
    for key in entries.keys() - _SETTING_BY_KEY.keys():
        if "detgate" in key.lower() or (key.startswith("d") and find_closest_match(key, _SETTING_BY_KEY, 0.85)):
            flag = "--" + key.replace("_", "-")
            hint = f"Pass {flag} on the command line." if flag in SWITCHES else format_suggestion(key, _SETTING_BY_KEY)
            raise DetgateError(f"Unknown setting {key}. {hint}")
