// What a template can call: functions, methods, filters and tests. An unknown name is an Error.
#pragma once

#include <initializer_list>
#include <string_view>
#include <utility>
#include <vector>

#include "coordinator/text/jinja/value.h"

namespace longleaf::jinja {

struct Arguments {
  struct Parameter {
    std::string_view name;
    Value fallback;  // None, unless given.
  };

  Values positional;
  std::vector<std::pair<std::string_view, Value>> named;

  // One value for each parameter. The first `required` must be given, and nothing else may be.
  Values Bind(std::initializer_list<Parameter> parameters, size_t required = 0) const;
  Value BindOne(std::string_view name) const { return Bind({{name}}, 1)[0]; }
};

// The global functions, apart from `namespace`, which needs the evaluator's memory.
bool HasFunction(std::string_view name);
Value CallFunction(std::string_view name, const Arguments& arguments);

bool HasMethod(const Value& object, std::string_view name);
Value CallMethod(const Value& object, std::string_view name, const Arguments& arguments);

Value ApplyFilter(std::string_view name, const Value& input, const Arguments& arguments);
bool ApplyTest(std::string_view name, const Value& input, const Arguments& arguments);

Value Join(const Value& sequence, std::string_view separator);

}  // namespace longleaf::jinja
