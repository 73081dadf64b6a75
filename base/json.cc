#include "base/json.h"

#include <charconv>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/file.h"
#include "base/json_allowance.h"
#include "base/status.h"

namespace longleaf {
namespace {

// Builds the tree from the parser's events. The library's own builder has no bound on depth, and
// searches an ordered object from its start for every key, which is quadratic.
class TreeBuilder final : public Json::json_sax_t {
 public:
  explicit TreeBuilder(int64_t& allowance) : allowance_(allowance) {}

  Json root;
  std::string error;

  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(int64_t value) override { return Add(value); }
  bool number_unsigned(uint64_t value) override { return Add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return Add(value); }
  bool string(std::string& value) override { return Charge(kHeapCost) && Add(std::move(value)); }
  bool binary(Json::binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return Open(); }
  bool start_array(size_t /*size*/) override { return Open(); }

  bool key(std::string& name) override {
    Level& level = levels_.back();
    const auto [entry, added] = level.slots.try_emplace(name, level.values.size());
    if (added) {
      level.keys.push_back(std::move(name));
      level.values.emplace_back();
    }
    level.slot = entry->second;
    return Charge(1 + kHeapCost);
  }

  bool end_array() override { return Add(Close().values); }

  bool end_object() override {
    Level level = Close();
    Json::object_t object;
    object.reserve(level.keys.size());
    for (size_t i = 0; i < level.keys.size(); ++i) {
      object.emplace_back(std::move(level.keys[i]), std::move(level.values[i]));
    }
    return Add(std::move(object));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& exception) override {
    // Keeps the position and the reason, without the library's prefix or the user's bytes.
    const std::string_view what = exception.what();
    const size_t start = what.find("] ") + 2;
    error = what.substr(start, what.find("; last read") - start).substr(0, 200);
    return false;
  }

 private:
  struct Level {
    Json::array_t values;
    std::vector<std::string> keys;  // Empty in an array.
    absl::flat_hash_map<std::string, size_t> slots;
    size_t slot = 0;  // Of the last key.
  };

  // Of an element that takes a block of memory, beyond the 1 of its place in the tree.
  static constexpr int kHeapCost = 3;

  bool Charge(int cost) {
    if ((allowance_ -= cost) >= 0) return true;
    error = "too many elements for a request of its size";
    return false;
  }

  bool Open() {
    if (levels_.size() == kMaxJsonDepth) {
      error = Cat("nested more than ", kMaxJsonDepth, " levels deep");
      return false;
    }
    levels_.emplace_back();
    return Charge(kHeapCost);
  }

  Level Close() {
    Level level = std::move(levels_.back());
    levels_.pop_back();
    return level;
  }

  bool Add(Json value) {
    if (levels_.empty()) {
      root = std::move(value);
    } else if (Level& level = levels_.back(); level.keys.empty()) {
      level.values.push_back(std::move(value));
    } else {
      level.values[level.slot] = std::move(value);
    }
    return Charge(1);
  }

  int64_t& allowance_;
  std::vector<Level> levels_;
};

// The UTF-16 unit of an escape such as \u00e9 at the start of `text`, or else 0.
int EscapedUnit(std::string_view text) {
  if (text.size() < 6 || !text.starts_with("\\u")) return 0;
  uint16_t unit = 0;
  std::from_chars(text.data() + 2, text.data() + 6, unit, 16);
  return unit;
}

// JavaScript and Python write half a surrogate pair where a text was cut inside a character.
// Returns the text with U+FFFD for each, or nothing if it has none.
std::string MendSurrogates(std::string_view text) {
  std::string mended;
  for (size_t at = text.find('\\'); at != text.npos; at = text.find('\\', at + 2)) {
    const int unit = EscapedUnit(text.substr(at));
    if ((unit & 0xF800) != 0xD800) continue;
    if (unit < 0xDC00 && (EscapedUnit(text.substr(at + 6)) & 0xFC00) == 0xDC00) {
      at += 6;
      continue;
    }
    if (mended.empty()) mended = text;
    mended.replace(at + 2, 4, "fffd");
  }
  return mended;
}

absl::StatusOr<Json> Build(std::string_view text, int64_t& allowance) {
  const std::string mended = MendSurrogates(text);
  if (!mended.empty()) text = mended;
  TreeBuilder builder(allowance);
  if (!Json::sax_parse(text, &builder)) return InvalidArgument("invalid JSON: ", builder.error);
  return std::move(builder.root);
}

}  // namespace

absl::StatusOr<Json> ParseJson(std::string_view text) {
  int64_t allowance = INT64_MAX;
  return Build(text, allowance);
}

absl::StatusOr<Json> JsonAllowance::Parse(std::string_view text) { return Build(text, left_); }

absl::StatusOr<Json> ReadJsonFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  absl::StatusOr<Json> json = ParseJson(text);
  if (!json.ok()) return Annotate(json.status(), path.string());
  if (!json->is_object()) return InvalidArgument(path.string(), " must hold a JSON object");
  return json;
}

}  // namespace longleaf
