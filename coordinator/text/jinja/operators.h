// Python's operators, and Jinja's rules for `a.b` and `a[b]`.
#pragma once

#include <string_view>

#include "coordinator/text/jinja/value.h"

namespace longleaf::jinja {

// One of + - * / // % ** ~. Integers have 64 bits, and overflow is an error.
Value Calculate(std::string_view op, const Value& a, const Value& b);

// One of == != < <= > >= in, or "not in".
bool Compare(std::string_view op, const Value& a, const Value& b);

// What is missing is undefined; looking inside an undefined value is an error.
Value GetAttribute(const Value& object, std::string_view name);
Value GetItem(const Value& object, const Value& key);

// A bound that was left out is none.
Value Slice(const Value& object, const Value& start, const Value& stop, const Value& step);

}  // namespace longleaf::jinja
