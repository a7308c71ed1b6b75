"""An environment's tools: their schemas, what is wrong with a call, and making the call."""

import inspect
import json
from copy import copy
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
lazy from jsonschema import Draft202012Validator, SchemaError

from drillyard.envs.loading import signature_of
from drillyard.errors import InputError, unknown
from drillyard.records import Message, Observation, Reply, ToolCall, tool_schema


class _Untitled(GenerateJsonSchema):
    """Titles repeat the names, in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value


class Toolbox:
    def __init__(self, tools: Any) -> None:
        if not isinstance(tools, list | tuple) or len(set(map(callable, tools))) > 1:
            raise InputError("An environment's tools must be a list of functions, or a list of JSON schemas.")
        self.given = copy(tools)
        self._functions: dict[str, TypeAdapter[Any]] = {}
        self.schemas = tuple(self._describe(tool) if callable(tool) else tool_schema(tool) for tool in tools)
        self._parameters = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in self.schemas}
        if len(self._parameters) < len(tools):
            raise InputError("Two of the environment's tools have the same name. Rename one.")
        json.dumps(self.schemas)

    @property
    def has_functions(self) -> bool:
        return bool(self._functions)

    def call(self, call: ToolCall) -> Any:
        return self._functions[call.name].validate_python(call.arguments)

    def complaint(self, reply: Reply) -> Observation:
        """What to answer a reply with a malformed call, of which none is then made. Empty where all is well."""
        if reply.flaw:
            return f"That tool call cannot be read: {reply.flaw}"
        faults = [self._fault(call) for call in reply.action.tool_calls]
        other = "Not run, because another call is wrong."
        return [{"role": "tool", "content": fault or other} for fault in faults] if any(faults) else ""

    def _fault(self, call: ToolCall) -> str:
        if call.name not in self._parameters:
            return str(unknown("tool", call.name[:100], self._parameters))
        try:
            Draft202012Validator.check_schema(self._parameters[call.name])
        except SchemaError as error:
            raise InputError(f"The parameters of the tool '{call.name}' are no JSON schema: {error.message}.") from None
        wrong = next(iter(Draft202012Validator(self._parameters[call.name]).iter_errors(call.arguments)), None)
        return f"Wrong arguments for {call.name}: {wrong.message[:200]}." if wrong else ""

    def _describe(self, function: Any) -> Message:
        """From its name, its annotations and its docstring."""
        if not (inspect.isfunction(function) or inspect.ismethod(function)) or not function.__name__.isidentifier():
            raise InputError(f"The tool {function!r} has no name of its own. Write it with `def`.")
        if next(iter(signature_of(function).parameters), None) == "self":
            raise InputError(
                f"The tool {function.__name__} is a method. Set self.tools = [self.{function.__name__}] in reset."
            )
        self._functions[function.__name__] = adapter = TypeAdapter(function)
        parameters = adapter.json_schema(schema_generator=_Untitled)
        description = inspect.getdoc(function) or ""
        return tool_schema({"name": function.__name__, "description": description, "parameters": parameters})
