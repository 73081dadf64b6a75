#include "coordinator/schema/schema.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <set>

#include "absl/strings/escaping.h"
#include "base/status.h"
#include "coordinator/schema/keywords.h"
#include "coordinator/schema/pattern.h"
#include "coordinator/schema/scalars.h"

namespace longleaf {
namespace {

// Merging copies schemas, so these count what is made and not what was given.
constexpr int kMaxDepth = 64;
constexpr int64_t kMaxWork = 4 << 20;  // Bytes copied, and kSchemaWork for each schema visited.
constexpr int kSchemaWork = 256;

using Types = std::set<std::string>;

// Each type, with the keywords that are about it alone.
const std::map<std::string, std::vector<const char*>>& TypeKeywords() {
  static const std::vector<const char*> kNumeric = {"minimum", "maximum", "exclusiveMinimum",
                                                    "exclusiveMaximum", "multipleOf"};
  static const std::map<std::string, std::vector<const char*>> kTable = {
      {"array", {"items", "prefixItems", "additionalItems", "minItems", "maxItems", "uniqueItems"}},
      {"boolean", {}},
      {"integer", kNumeric},
      {"null", {}},
      {"number", kNumeric},
      {"object",
       {"properties", "required", "additionalProperties", "unevaluatedProperties",
        "patternProperties", "propertyNames", "minProperties", "maxProperties"}},
      {"string", {"minLength", "maxLength", "pattern", "format"}}};
  return kTable;
}

std::string TypeOf(const Json& value) {
  if (!value.is_number()) return value.type_name();
  return value == std::floor(value.get<double>()) ? "integer" : "number";
}

// Those that a "type" names, with "integer" wherever there is "number".
Types Named(const Json& type) {
  Types types;
  for (const Json& name : type) types.insert(name.is_string() ? name.get<std::string>() : "");
  if (types.contains("number")) types.insert("integer");
  return types;
}

Types Common(Types a, const Types& b) {
  std::erase_if(a, [&](const std::string& type) { return !b.contains(type); });
  return a;
}

Json Either(Json branches) {
  return branches.size() == 1 ? branches[0] : Json{{"anyOf", std::move(branches)}};
}

Json Both(const Json& a, const Json& b) { return {{"allOf", Json::array({a, b})}}; }

// Whether a keyword of `a` would come to spare values that it judges, were `b` merged into it.
bool Overlaps(const Json& a, const Json& b) {
  const auto judges = [&](const char* name) { return a.value(name, Json(true)) != true; };
  const auto adds = [&](const char* name) {
    return b.contains(name) && b[name] != a.value(name, Json());
  };
  if (judges("items") && adds("prefixItems")) return true;
  if (!judges("additionalProperties")) return false;
  const Json named = a.value("properties", Json::object());
  const Json others = b.value("properties", Json::object());
  for (const auto& [name, property] : others.items()) {
    if (!named.contains(name)) return true;
  }
  return adds("patternProperties");
}

class Rewriter {
 public:
  Rewriter(const Json& root, Unenforced unenforced) : root_(root), verdict_{unenforced} {}

  absl::StatusOr<Json> Run() {
    Json result = Rewrite(root_, "#", 0);
    // In turn, so that a long chain of references takes no stack.
    for (size_t i = 0; i < referenced_.size(); ++i) {
      const auto [target, place] = referenced_[i];
      definitions_.emplace_back(Cat("d", i), Rewrite(*target, place, 0));
    }
    for (const auto& [branches, place] : exclusive_) CheckExclusive(branches, place);
    RETURN_IF_ERROR(verdict_.error);
    if (!definitions_.empty()) result["$defs"] = std::move(definitions_);
    return result;
  }

 private:
  // False once there is an error.
  bool Spend(int64_t work, int depth = 0) {
    work_ += work;
    if (depth > kMaxDepth) {
      verdict_.error.Update(InvalidArgument("the schema is nested more than ", kMaxDepth,
                                            " levels deep, once its allOf and $ref are merged"));
    } else if (work_ > kMaxWork) {
      verdict_.error.Update(InvalidArgument("the schema is too large: it may have about ",
                                            kMaxWork / kSchemaWork, " parts, once merged"));
    }
    return verdict_.error.ok();
  }

  Json Rewrite(const Json& schema, const std::string& place, int depth) {
    if (!Spend(kSchemaWork + std::ssize(place) / 16, depth)) return Json::object();
    Keywords keywords(schema, place, verdict_);
    if (keywords.Has("$ref") || keywords.Has("allOf")) {
      // Alone they are not merged, so that a schema may hold itself.
      const Json* target = Resolve(keywords);
      const Json* parts = keywords.Take("allOf", &Json::is_array);
      if (keywords.empty() && target && !parts) return Refer(*target, schema["$ref"]);
      if (keywords.empty() && !target && parts && parts->size() == 1) {
        return Rewrite(parts->front(), place, depth + 1);
      }
      return Rewrite(Merged(schema, place, depth), place, depth + 1);
    }
    for (const char* name : {"anyOf", "oneOf"}) {
      const Json* branches = keywords.Take(name, &Json::is_array);
      if (branches && branches->empty()) keywords.Refuse(name, "it is empty");
      if (branches && !branches->empty()) {
        return Union(name, *branches, TakeRest(schema, keywords), place, depth);
      }
    }
    Json result =
        keywords.Has("const") || keywords.Has("enum") ? Literals(keywords) : Typed(keywords, depth);
    keywords.RefuseRest();
    return result;
  }

  const Json* Resolve(Keywords& keywords) const {
    const Json* reference = keywords.Take("$ref", &Json::is_string);
    if (reference == nullptr) return nullptr;
    const auto& uri = reference->get_ref<const std::string&>();
    std::string pointer;
    for (size_t i = 1; i < uri.size(); ++i) {
      const bool is_escape = uri[i] == '%';
      pointer += is_escape ? absl::HexStringToBytes(uri.substr(i + 1, 2)) : uri.substr(i, 1);
      i += is_escape ? 2 : 0;
    }
    try {
      if (uri.starts_with('#')) return &root_.at(Json::json_pointer(pointer));
    } catch (const Json::exception& /*error*/) {
      // Refused below.
    }
    keywords.Refuse("$ref", Cat(uri, " is not a place in this schema"));
    return nullptr;
  }

  Json Refer(const Json& target, const std::string& place) {
    const auto [entry, is_new] = numbers_.try_emplace(&target, referenced_.size());
    if (is_new) referenced_.emplace_back(&target, place);
    return {{"$ref", Cat("#/$defs/d", entry->second)}};
  }

  // pydantic leaves a union's tag out of `required` if it has a default, and yet needs it.
  static Json TakeRest(const Json& schema, Keywords& keywords) {
    Json rest = keywords.TakeRest();
    const Json::json_pointer tag("/discriminator/propertyName");
    if (schema.contains("oneOf") && schema.contains(tag) && schema.at(tag).is_string()) {
      MergeKeyword("required", Json::array({schema.at(tag)}), rest);
    }
    return rest;
  }

  // The keywords of `schema`, and of its $ref and allOf, as one schema.
  Json Merged(const Json& schema, const std::string& place, int depth) {
    Json merged = Json::object();
    if (!Spend(kSchemaWork + std::ssize(schema.dump()), depth)) return merged;
    Keywords keywords(schema, place, verdict_);
    const auto add = [&](const Json& part) {
      if (!Spend(std::ssize(merged.dump()))) return;
      if (Overlaps(part, merged) || Overlaps(merged, part)) {
        keywords.Refuse("allOf", "one part's additionalProperties or items bears on another part");
      }
      for (const auto& [name, value] : part.items()) {
        if (!MergeKeyword(name, value, merged)) {
          keywords.Refuse(name, "two parts give it differently");
        }
      }
    };
    if (const Json* target = Resolve(keywords)) add(Merged(*target, place, depth + 1));
    if (const Json* parts = keywords.Take("allOf", &Json::is_array)) {
      for (const Json& part : *parts) add(Merged(part, place, depth + 1));
    }
    add(TakeRest(schema, keywords));
    // It spares the properties of this schema's parts, but not of those merged with it later.
    if (merged.contains("unevaluatedProperties")) {
      merged.emplace("additionalProperties", Json(merged["unevaluatedProperties"]));
      merged.erase("unevaluatedProperties");
    }
    return merged;
  }

  static bool MergeKeyword(const std::string& name, const Json& value, Json& merged) {
    const auto [entry, is_new] = merged.emplace(name, Json(value));
    Json& held = *entry;
    if (is_new || held == value) return true;
    if (name == "type") {
      held = Common(Named(held), Named(value));
    } else if (name == "required" && held.is_array() && value.is_array()) {
      held.insert(held.end(), value.begin(), value.end());
    } else if (name == "properties" && held.is_object() && value.is_object()) {
      for (const auto& [key, property] : value.items()) {
        held[key] = held.contains(key) ? Both(held[key], property) : property;
      }
    } else {
      return false;
    }
    return true;
  }

  // xgrammar would ignore the keywords beside a union, so each branch gets them.
  Json Union(std::string_view name, const Json& branches, const Json& shared,
             const std::string& place, int depth) {
    Json results = Json::array();
    for (const Json& branch : branches) {
      const std::string inner = Cat(place, "/", name, "/", results.size());
      if (!Spend(0)) break;
      Json whole = shared;
      whole["allOf"] = Json::array({branch});
      if (name == "oneOf" && shared.contains("required")) {
        // Each is rewritten once, so that a branch of a tagged union may hold that union.
        const std::string key = whole.dump();
        Spend(kSchemaWork + std::ssize(key));
        results.push_back(Refer(tagged_.try_emplace(key, std::move(whole)).first->second, inner));
      } else {
        results.push_back(Rewrite(shared.empty() ? branch : whole, inner, depth + 1));
      }
    }
    if (name == "oneOf" && Spend(std::ssize(results.dump()))) {
      exclusive_.emplace_back(results, place);
    }
    return Either(std::move(results));
  }

  // A oneOf is enforced as an anyOf, which is right if no value fits two of its branches.
  void CheckExclusive(const Json& branches, const std::string& place) {
    if (verdict_.unenforced == Unenforced::kDrop) return;
    for (size_t a = 0; a < branches.size(); ++a) {
      for (size_t b = 0; b < a && Spend(0); ++b) {
        if (Disjoint(branches[a], branches[b], 0)) continue;
        Keywords(Json(true), place, verdict_)
            .Refuse("oneOf", "a value might fit two branches; use anyOf, or a required const");
      }
    }
  }

  // Of rewritten schemas. It goes by what the originals say too: types, literals and `required`.
  bool Disjoint(const Json& a, const Json& b, int depth) {
    constexpr int kDeepest = 12;
    if (depth > kDeepest || !Spend(4)) return false;
    for (const auto& [one, other] : {std::pair(&a, &b), std::pair(&b, &a)}) {
      const auto apart = [&, other = other](const Json& part) {
        return Disjoint(part, *other, depth + 1);
      };
      if (one->contains("$ref")) {
        const std::string& uri = one->at("$ref").get_ref<const std::string&>();
        return apart(definitions_.at(uri.substr(uri.rfind('/') + 1)));
      }
      if (one->contains("anyOf")) return std::ranges::all_of(one->at("anyOf"), apart);
    }
    if (a.contains("enum") && b.contains("enum")) {
      return Spend(std::ssize(a["enum"]) * std::ssize(b["enum"])) &&
             std::ranges::find_first_of(a["enum"], b["enum"]) == a["enum"].end();
    }
    if (a.empty() || b.empty() || a.contains(kInferred) || b.contains(kInferred)) return false;
    if (Common(TypesOf(a), TypesOf(b)).empty()) return true;
    if (!a.contains("required") || !b.contains("required")) return false;
    return std::ranges::any_of(a["required"], [&](const Json& name) {
      const auto& key = name.get_ref<const std::string&>();
      return Spend(std::ssize(b["required"])) && std::ranges::count(b["required"], name) > 0 &&
             Disjoint(a["properties"][key], b["properties"][key], depth + 1);
    });
  }

  static Types TypesOf(const Json& rewritten) {
    if (rewritten.contains("type")) return Named(rewritten["type"]);
    Types types;
    for (const Json& value : rewritten["enum"]) types.insert(TypeOf(value));
    return types;
  }

  static Json Literals(Keywords& keywords) {
    const Json* constant = keywords.Take("const");
    const Json* listed = keywords.Take("enum", &Json::is_array);
    const Json* type = keywords.Take("type");
    const Types types = type ? Named(*type) : Types();
    Json values = Json::array();
    for (const Json& value : listed ? *listed : constant ? Json::array({*constant}) : values) {
      if (constant && value != *constant) continue;
      if (!type || types.contains(TypeOf(value))) values.push_back(value);
    }
    if (!values.empty()) return {{"enum", std::move(values)}};
    keywords.Refuse(constant ? "const" : "enum", "no value fits");
    return Json::object();
  }

  Json Typed(Keywords& keywords, int depth) {
    const Json* type = keywords.Take("type");
    Types types = type ? Named(*type) : Types();
    for (const auto& [name, own] : TypeKeywords()) {
      const auto has = [&](const char* keyword) { return keywords.Has(keyword); };
      if (!type && std::ranges::any_of(own, has)) types.insert(name);
    }
    if (types.contains("number")) types.erase("integer");
    if (type && types.empty()) keywords.Refuse("type", "no type is left");

    Json branches = Json::array();
    for (const std::string& name : types) {
      if (!TypeKeywords().contains(name)) {
        keywords.Refuse("type", Cat("there is no type \"", name, "\""));
        return Json::object();
      }
      branches.push_back(name == "object"    ? Object(keywords, depth)
                         : name == "array"   ? Array(keywords, depth)
                         : name == "string"  ? StringSchema(keywords)
                         : name == "integer" ? IntegerSchema(keywords)
                         : name == "number"  ? NumberSchema(keywords)
                                             : Json{{"type", name}});
      if (!type) branches.back()[kInferred] = true;
    }
    // Those of other types ask nothing of these values.
    for (const auto& [name, own] : TypeKeywords()) {
      for (const char* keyword : own) keywords.Take(keyword);
    }
    return branches.empty() ? Json::object() : Either(std::move(branches));
  }

  Json Array(Keywords& keywords, int depth) {
    const Json* first = keywords.Take("prefixItems", &Json::is_array);
    const Json* rest = keywords.Take("items");
    if (rest && rest->is_array() && !first) {  // Before draft 2020-12.
      first = std::exchange(rest, keywords.Take("additionalItems"));
    }
    const int64_t least = keywords.TakeCount("minItems").value_or(0);
    const int64_t most = keywords.TakeCount("maxItems").value_or(Count::kAny);
    if (const Json* unique = keywords.Take("uniqueItems"); unique && *unique != false && most > 1) {
      keywords.Refuse("uniqueItems");
    }

    Json prefix = Json::array();
    for (int64_t i = 0; first && i < std::min(std::ssize(*first), most); ++i) {
      prefix.push_back(Rewrite((*first)[i], Cat(keywords.place(), "/prefixItems/", i), depth + 1));
    }
    const bool closed = rest ? *rest == false : first && least <= std::ssize(prefix);
    Json schema = {{"type", "array"}, {"items", !closed}};
    if (rest && !closed) schema["items"] = Rewrite(*rest, keywords.place() + "/items", depth + 1);
    if (least > (closed ? std::ssize(prefix) : most)) {
      keywords.Refuse("minItems", "the array cannot have so many");
    } else if (least > 0) {
      schema["minItems"] = least;
    }
    if (most < Count::kAny) schema["maxItems"] = most;
    if (!prefix.empty()) schema["prefixItems"] = std::move(prefix);
    return schema;
  }

  Json Object(Keywords& keywords, int depth) {
    const Json* named = keywords.Take("properties", &Json::is_object);
    const Json* others = keywords.Take("additionalProperties");
    if (const Json* unevaluated = keywords.Take("unevaluatedProperties"); !others) {
      others = unevaluated;
    }
    // Keys that a schema does not name are seldom wanted, unless it names none.
    const bool forbids_others = others && *others == false;
    Json other_values = !named && !forbids_others;
    if (others && !forbids_others) {
      other_values = Rewrite(*others, keywords.place() + "/additionalProperties", depth + 1);
    }

    Json::object_t properties;
    std::set<std::string> names;
    if (named) {
      for (const auto& [name, property] : named->items()) {
        names.insert(name);
        properties.emplace_back(
            name, Rewrite(property, Cat(keywords.place(), "/properties/", name), depth + 1));
      }
    }
    std::set<std::string> required;
    const Json* listed = keywords.Take("required", &Json::is_array);
    for (size_t i = 0; listed && i < listed->size(); ++i) {
      const Json& name = (*listed)[i];
      if (!name.is_string() || (forbids_others && !names.contains(name))) {
        keywords.Refuse("required", Cat(name.dump(), " is not among the properties"));
        continue;
      }
      required.insert(name);
      if (names.insert(name).second && Spend(kSchemaWork + std::ssize(other_values.dump()))) {
        properties.emplace_back(name, other_values.is_object() ? other_values : Json::object());
      }
    }

    Json schema = {{"type", "object"}, {"additionalProperties", std::move(other_values)}};
    if (!required.empty()) schema["required"] = required;
    if (!properties.empty()) schema["properties"] = std::move(properties);
    ConstrainKeys(keywords, depth, schema);
    CountKeys(keywords, names.size(), required.size(), schema);
    return schema;
  }

  void ConstrainKeys(Keywords& keywords, int depth, Json& schema) {
    const Json any_string = {{"type", "string"}};
    if (const Json* names = keywords.Take("propertyNames")) {
      Json keys = Rewrite(Both(any_string, *names), keywords.place() + "/propertyNames", depth + 1);
      if (keys != any_string && schema.contains("properties")) {
        keywords.Refuse("propertyNames", "it cannot be combined with named properties");
      } else if (keys != any_string && schema["additionalProperties"] != false) {
        schema["propertyNames"] = std::move(keys);
      }
    }
    const Json* patterns = keywords.Take("patternProperties", &Json::is_object);
    if (patterns == nullptr || patterns->empty()) return;
    if (patterns->size() > 1 || schema.contains("properties") || schema.contains("propertyNames")) {
      return keywords.Refuse("patternProperties", "it may have one pattern, and no other keys");
    }
    const absl::StatusOr<std::string> pattern = TranslatePattern(patterns->begin().key(), {});
    if (!pattern.ok()) {
      return keywords.Refuse("patternProperties", StdView(pattern.status().message()));
    }
    schema["propertyNames"] = {{"type", "string"}, {"pattern", *pattern}};
    schema["additionalProperties"] =
        Rewrite(patterns->front(), keywords.place() + "/patternProperties", depth + 1);
  }

  static void CountKeys(Keywords& keywords, int64_t named, int64_t required, Json& schema) {
    const int64_t least = keywords.TakeCount("minProperties").value_or(0);
    const int64_t most = keywords.TakeCount("maxProperties").value_or(Count::kAny);
    if (most < std::max(least, required)) return keywords.Refuse("maxProperties", "it is too low");
    if (most < Count::kAny) schema["maxProperties"] = most;
    if (least <= required) return;
    // A key that is not named may come twice, and then counts once.
    if (least > (schema["additionalProperties"] == false ? named : 1)) {
      return keywords.Refuse("minProperties", "only named properties can be counted");
    }
    schema["minProperties"] = least;
  }

  // Marks a type that was guessed from the keywords: the original allows the other types too.
  static constexpr char kInferred[] = "x-inferred";

  const Json& root_;
  Verdict verdict_;
  int64_t work_ = 0;
  std::deque<std::pair<const Json*, std::string>> referenced_;  // With their places.
  std::map<const Json*, size_t> numbers_;                       // In `referenced_`.
  std::map<std::string, Json> tagged_;  // Branches with what their union requires, by their text.
  Json::object_t definitions_;
  std::vector<std::pair<Json, std::string>> exclusive_;  // Each oneOf's branches and place.
};

}  // namespace

absl::StatusOr<Json> EnforceableSchema(const Json& schema, Unenforced unenforced) {
  return Rewriter(schema, unenforced).Run();
}

}  // namespace longleaf
