"""Generation of a pyspark.ml class's `Param`s, getters and setters from the keywords of its constructor."""

from __future__ import annotations

import difflib
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from pyspark.ml.param import Param, Params

from lfm_spark.errors import InputError


def to_plain_value(value: Any) -> Any:
    """Convert numpy scalars and arrays, also inside containers, to values that JSON can serialize."""
    if isinstance(value, np.generic | np.ndarray):
        return to_plain_value(value.tolist())
    if isinstance(value, Mapping):
        return {str(to_plain_value(key)): to_plain_value(element) for key, element in value.items()}
    return list(map(to_plain_value, value)) if isinstance(value, list | tuple) else value


def _parse_parameter_docs(docstring: str) -> dict[str, str]:
    """Return the description of each name in the Parameters section of a numpydoc docstring."""
    entries = re.findall(r"(?m)^(\w[\w, ]*) : .*\n((?:    .*\n)+)", inspect.cleandoc(docstring) + "\n")
    return {name: " ".join(text.split()) for names, text in entries for name in names.split(", ")}


def _create_accessors(name: str) -> dict[str, Callable[..., Any]]:
    """Return the getter and the setter by method name: `getUserCol` and `setUserCol` for `user_col`."""

    def get_value(self: Params) -> Any:
        return self.getOrDefault(name)

    def set_value(self: Params, value: Any) -> Params:
        return self._set(**{name: value})

    get_value.__doc__ = f"Return the value of `{name}`."
    set_value.__doc__ = f"Set `{name}`, and return this object."
    suffix = "".join(word[0].upper() + word[1:] for word in name.split("_"))
    return {f"get{suffix}": get_value, f"set{suffix}": set_value}


class KeywordParams(Params):
    """In a subclass, each keyword-only argument of `__init__` becomes a `Param` with the same default.

    The class docstring provides their descriptions. Only the keywords that a caller passes count as set.
    """

    _defaults: ClassVar[dict[str, Any]] = {}
    _hints: ClassVar[Mapping[str, str]] = {}  # for unknown keywords that callers know from other libraries

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not (original_init := vars(cls).get("__init__")):
            return
        parameters = inspect.signature(original_init).parameters
        defaults = {name: entry.default for name, entry in parameters.items() if entry.kind == entry.KEYWORD_ONLY}
        new_names = [name for name in defaults if name not in cls._defaults]
        if not new_names:
            return
        cls._defaults = cls._defaults | defaults
        descriptions = _parse_parameter_docs(cls.__doc__ or "")
        for name in new_names:
            setattr(cls, name, Param(Params._dummy(), name, descriptions.get(name, name), cls._get_converter(name)))
            for method_name, accessor in _create_accessors(name).items():
                setattr(cls, method_name, accessor)

        @functools.wraps(original_init)
        def initialize_params(self: KeywordParams, *arguments: Any, **keywords: Any) -> None:
            cls._reject_unknown_names(keywords.keys() - parameters.keys())
            original_init(self, *arguments, **keywords)
            self._setDefault(**self._defaults)
            self.setParams(**{name: value for name, value in keywords.items() if name in defaults})

        cls.__init__ = initialize_params  # type: ignore[assignment, method-assign]

    @classmethod
    def _get_converter(cls, name: str) -> Callable[[Any], Any]:
        """Return the function that converts each value set for the parameter `name`."""
        return to_plain_value

    @classmethod
    def _reject_unknown_names(cls, names: Iterable[str]) -> None:
        for name in sorted(set(names) - cls._defaults.keys()):
            closest_name = difflib.get_close_matches(name, cls._defaults, n=1, cutoff=0)[0]
            hint = cls._hints.get(name, f"Did you mean {closest_name!r}?")
            raise InputError(f"There is no setting {name!r}. {hint}")

    def _validate_params(self) -> None:
        """Raise `InputError` for values that are invalid, alone or in combination."""

    def setParams(self, **values: Any) -> Self:
        """Set several of the constructor's keywords, and return this object."""
        self._reject_unknown_names(values)
        self.copy()._set(**values)._validate_params()
        return self._set(**values)

    def _get_explicit_values(self) -> dict[str, Any]:
        return {param.name: value for param, value in self._paramMap.items()}

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
