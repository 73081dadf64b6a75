#pragma once

#include <cstdlib>
#include <initializer_list>
#include <string>
#include <string_view>

#include "base/status.h"

namespace longleaf {

// For the error of a connection that failed: names the proxy in the first of `variables` that is
// set, without its password. Empty if there is none.
inline std::string ProxyAdvice(std::initializer_list<const char*> variables) {
  for (const char* name : variables) {
    const char* value = std::getenv(name);
    if (value == nullptr || *value == '\0') continue;
    const std::string_view url = value;
    return Cat(name, " sends the call through the proxy ", url.substr(url.rfind('@') + 1),
               " unless no_proxy lists the host; ");
  }
  return "";
}

}  // namespace longleaf
