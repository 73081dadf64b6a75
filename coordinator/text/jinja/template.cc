#include "coordinator/text/jinja/template.h"

#include <utility>

#include "coordinator/text/jinja/evaluator.h"
#include "coordinator/text/jinja/parser.h"

namespace longleaf::jinja {
namespace {

Value FromJson(const Json& json) {
  if (json.is_string()) return Value::String(json.get<std::string>());
  if (json.is_boolean()) return Value::Bool(json.get<bool>());
  if (json.is_number_float()) return Value::Float(json.get<double>());
  if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX) {
    return Value::String(std::to_string(json.get<uint64_t>()), Kind::kHugeInt);
  }
  if (json.is_number()) return Value::Int(json.get<int64_t>());
  if (!json.is_structured()) return {};
  Values keys;
  Values values;
  for (auto member = json.begin(); member != json.end(); ++member) {
    if (json.is_object()) keys.push_back(Value::String(member.key()));
    values.push_back(FromJson(*member));
  }
  return json.is_object() ? Value::Dict(std::move(keys), std::move(values))
                          : Value::List(std::move(values));
}

absl::Status ToStatus(const Error& error) {
  if (error.line == 0) return InvalidArgument(error.message);
  return InvalidArgument("line ", error.line, ": ", error.message);
}

}  // namespace

absl::StatusOr<Template> Template::Parse(std::string_view source) try {
  if (source.size() > kMaxSourceBytes) {
    return InvalidArgument("the template is larger than ", kMaxSourceBytes >> 20, " MiB");
  }
  Template parsed;
  parsed.program_ = std::make_shared<const Block>(jinja::Parse(source));
  return parsed;
} catch (const Error& error) {
  return ToStatus(error);
}

absl::StatusOr<std::string> Template::Render(const Json& variables, size_t max_steps) const try {
  const Budget budget(max_steps);
  Variables values;
  for (const auto& [name, json] : variables.get_ref<const Json::object_t&>()) {
    values[name] = FromJson(json);
  }
  return Evaluate(*program_, std::move(values));
} catch (const Error& error) {
  return ToStatus(error);
}

}  // namespace longleaf::jinja
