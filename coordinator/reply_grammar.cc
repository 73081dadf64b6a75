#include "coordinator/reply_grammar.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "coordinator/call.h"
#include "coordinator/constraint.h"
#include "coordinator/text/optional_json.h"
#include "coordinator/text/scanning.h"
#include "coordinator/text/schema_view.h"

namespace longleaf {
namespace {

constexpr std::string_view kToolsField = "chat.tools_json";

// ---- The nodes of a structural tag. Null stands for the empty text. ----

Json Group(const char* type, Json::array_t elements) {
  std::erase_if(elements, [](const Json& element) { return element.is_null(); });
  if (elements.size() <= 1) return elements.empty() ? Json() : std::move(elements.front());
  Json group = {{"type", type}};
  group["elements"] = std::move(elements);
  return group;
}

template <class... Formats>
Json Sequence(Formats... formats) {
  Json::array_t elements;
  (elements.push_back(std::move(formats)), ...);
  return Group("sequence", std::move(elements));
}

Json Wrap(const char* type, Json content) {
  if (content.is_null()) return content;
  Json wrapped = {{"type", type}};
  wrapped["content"] = std::move(content);
  return wrapped;
}

Json Optional(Json content) { return Wrap("optional", std::move(content)); }

Json Text(std::string_view text) {
  return text.empty() ? Json() : Json{{"type", "const_string"}, {"value", text}};
}

Json Regex(std::string_view pattern) { return {{"type", "regex"}, {"pattern", pattern}}; }

Json AnyTextWithout(const std::vector<std::string>& texts) {
  return {{"type", "any_text"}, {"excludes", texts}};
}

// ---- Arguments ----

// xgrammar's grammar for MiniMax's elements cannot restrict a string, or take a key or a type that
// the schema leaves open. So an open value becomes a string, and an object has only its named keys.
// The schema is as SchemaFormat rewrote it.
absl::Status NarrowForElements(Json& schema, bool strict) {
  if (!schema.is_object() || schema.empty()) schema = {{"type", "string"}};
  for (const char* keyword : {"pattern", "format", "minLength", "maxLength", "minProperties"}) {
    if (schema.erase(keyword) > 0 && strict) {
      return InvalidArgument("\"", keyword, "\" cannot be enforced in this model's form of calls");
    }
  }
  schema.erase("propertyNames");
  if (schema.contains("additionalProperties")) schema["additionalProperties"] = false;
  if (schema.contains("items") && schema["items"] != false) {
    RETURN_IF_ERROR(NarrowForElements(schema["items"], strict));
  }
  for (const char* keyword : {"properties", "$defs", "prefixItems", "anyOf"}) {
    if (!schema.contains(keyword)) continue;
    for (Json& part : schema[keyword]) RETURN_IF_ERROR(NarrowForElements(part, strict));
  }
  return absl::OkStatus();
}

// xgrammar would let a Qwen parameter that has a length run on over "</parameter>", and so skip the
// parameters after it. This gives it a pattern that cannot.
void KeepEndTagOut(Json& parameter, const Json& root) {
  if (parameter.contains("anyOf")) {
    for (Json& branch : parameter["anyOf"]) KeepEndTagOut(branch, root);
    return;
  }
  const SchemaView view(root, {&parameter});
  const auto least = view.Find("minLength");
  const auto most = view.Find("maxLength");
  if (!view.AllowsOnly("string") || least.size() + most.size() == 0) {
    return;
  }
  // To be counted exactly, each repeat must be one valid character.
  const std::string repeated = most.empty() ? "([^<]|<+([^</]|/[^<p]|/p[^<a]|/pa[^<r]))"
                                            : "[\\t\\n\\r -;=-\uD7FF\uE000-\U0010FFFF]";
  parameter = {{"type", "string"},
               {"pattern", Cat(repeated, "{", least.empty() ? "0" : least.front()->dump(), ",",
                               most.empty() ? "" : most.front()->dump(), "}")}};
}

absl::StatusOr<Json> ParametersFormat(const Tool& tool) {
  Json schema = tool.parameters.is_null() ? Json{{"properties", Json::object()}} : tool.parameters;
  if (schema.is_object() && !schema.contains("$ref")) schema.emplace("type", "object");
  if (!schema.contains("$ref") && Member(schema, "type") != "object") {
    return InvalidArgument("they must describe an object");
  }
  return SchemaFormat(schema, tool.strict ? Unenforced::kRefuse : Unenforced::kDrop);
}

// A tool that is not strict is held to as much of its schema as can be enforced.
absl::StatusOr<Json> Arguments(const Tool& tool, ArgumentSyntax syntax) {
  absl::StatusOr<Json> given = ParametersFormat(tool);
  if (!given.ok() && !tool.strict) given = SchemaFormat({{"type", "object"}}, Unenforced::kDrop);
  ASSIGN_OR_RETURN(Json format, std::move(given));
  if (syntax == ArgumentSyntax::kJson) return format;
  // With more, the parser could not tell a string's own space from the space around it.
  format["max_whitespace_cnt"] = 1;
  format["style"] = syntax == ArgumentSyntax::kQwenXml ? "qwen_xml" : "minimax_m3_xml";
  Json& schema = format["json_schema"];
  if (syntax == ArgumentSyntax::kMiniMaxXml) {
    RETURN_IF_ERROR(NarrowForElements(schema, tool.strict));
  } else if (schema.contains("properties")) {
    for (Json& parameter : schema["properties"]) KeepEndTagOut(parameter, schema);
  }
  return format;
}

bool CanSpell(const ToolFormat& format, std::string_view name) {
  if (name.empty() || name.size() > kMaxCallNameBytes) return false;
  if (format.call_is_json()) return true;
  const auto holds = [name](std::string_view text) {
    return !text.empty() && name.find(text) != name.npos;
  };
  return name == Trim(name) && !holds("\n") && !holds(Trim(format.name_close)) &&
         !holds(format.id_open);
}

// ---- The reply ----

absl::StatusOr<Json> OneCall(const ToolFormat& format, const std::vector<Tool>& tools) {
  Json id;
  if (!format.id_open.empty()) {
    id = Optional(Sequence(Text(format.id_open), Regex(Cat("[a-zA-Z0-9]{", kShortIdSize, "}"))));
  }
  Json::array_t choices;
  std::set<std::string_view> names;
  for (const Tool& tool : tools) {
    if (!names.insert(tool.name).second) continue;  // The parser goes by the first, too.
    if (!CanSpell(format, tool.name)) {
      return InvalidField(kToolsField, "a tool has a name that this model's calls cannot hold");
    }
    absl::StatusOr<Json> arguments = Arguments(tool, format.arguments);
    if (!arguments.ok()) {
      const std::string whose = Cat("the parameters of \"", tool.name, "\"");
      return WithField(Annotate(arguments.status(), whose), kToolsField);
    }
    choices.push_back(Sequence(Text(format.Spell(tool.name)), id, Text(format.name_close),
                               *std::move(arguments)));
  }
  return Sequence(Text(format.name_open), Group("or", std::move(choices)), Text(format.call_close));
}

// Separators are optional, so that each schema stands in the grammar only once.
Json Calls(const ToolFormat& format, Json call, bool several) {
  const auto repeat = [&](Json part, NextCall where) {
    if (!several || format.next_call != where) return part;
    return Wrap("plus", Sequence(std::move(part), Optional(Text(format.separator))));
  };
  const Json marker = Text(format.marker);
  Json block = Sequence(format.marker_is_optional ? Optional(marker) : marker, Text(format.open),
                        repeat(std::move(call), NextCall::kSameBlock), Text(format.close));
  return repeat(std::move(block), NextCall::kNewBlock);
}

// Text in which the parser finds no marker.
Json FreeText(const ReplyFormat& format) {
  std::vector<std::string> markers = format.BareOpenings();
  markers.emplace_back(format.calls->marker);
  if (format.reasoning == Reasoning::kMayOpen) markers.emplace_back(format.tags.open);
  return AnyTextWithout(markers);
}

Json FreeReasoning(const ReplyFormat& format) {
  if (format.reasoning == Reasoning::kNone) return nullptr;
  const ReasoningTags& tags = format.tags;
  const Json text = AnyTextWithout({std::string(tags.close)});
  const Json end = Sequence(Text(tags.close), Regex(Cat("\\n{0,", kMaxBreaksAfterReasoning, "}")));
  if (format.reasoning == Reasoning::kOpen) return Sequence(text, end);
  const Json opened = Sequence(Text(tags.open), text);
  return Optional(Sequence(tags.closes_alone ? Optional(opened) : opened, end));
}

}  // namespace

absl::StatusOr<std::string> ReplyGrammar(const v1::GenerateRequest& request, ReplyFormat& format) {
  const v1::Chat& chat = request.chat();
  const bool named = !chat.required_tool().empty();
  const bool required = named || chat.tool_choice() == v1::TOOL_CHOICE_REQUIRED;
  if (required && format.calls == nullptr) {
    return InvalidField("chat.tool_choice",
                        "a call cannot be required, since this model's form of calls is not known; "
                        "start the server with --tool-format");
  }
  Json answer;
  if (request.has_constraint()) {
    ASSIGN_OR_RETURN(answer, ConstraintFormat(request.constraint()));
  }
  const bool strict = format.calls != nullptr && std::ranges::any_of(format.tools, &Tool::strict);
  if (!required && !strict && answer.is_null()) return "";

  format.held = required || !answer.is_null() ? Held::kAll : Held::kCalls;
  if (named) {
    std::erase_if(format.tools,
                  [&](const Tool& tool) { return tool.name != chat.required_tool(); });
  }
  if (format.calls != nullptr) {
    ASSIGN_OR_RETURN(Json call, OneCall(*format.calls, format.tools));
    // As in OpenAI's API, a named function is called just once.
    Json calls = Calls(*format.calls, std::move(call), !named && AllowsSeveralCalls(chat));
    if (format.held == Held::kCalls) {
      answer = Sequence(FreeText(format), Optional(std::move(calls)));
    } else {
      answer = Group("or", {std::move(calls), required ? Json() : std::move(answer)});
    }
  }
  absl::StatusOr<std::string> tag =
      StructuralTag(Sequence(FreeReasoning(format), std::move(answer)));
  if (tag.ok()) return tag;
  return WithField(tag.status(), format.calls != nullptr ? kToolsField : "constraint");
}

}  // namespace longleaf
