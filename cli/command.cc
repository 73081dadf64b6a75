// The only file that includes CLI11, which splits the arguments and prints the help.
#include "cli/command.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <map>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "cli/config_file.h"

namespace longleaf::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kMisused = 2;
constexpr int kInterrupted = 130;
constexpr size_t kHelpIndent = 32;
constexpr size_t kHelpWidth = 100;

bool IsPositional(const Flag& flag) { return absl::ascii_isupper(flag.name.front()); }

std::string Wrap(const std::string& text) {
  std::string wrapped;
  size_t column = kHelpIndent;
  for (const absl::string_view word : absl::StrSplit(text, ' ')) {
    const bool fits = column + word.size() < kHelpWidth;
    absl::StrAppend(&wrapped, wrapped.empty() ? "" : fits ? " " : "\n", word);
    column = (fits ? column : kHelpIndent) + word.size() + 1;
  }
  return wrapped;
}

// CLI11 would print a negation as "--no-cache{false}".
class HelpFormatter : public CLI::Formatter {
  std::string make_option_name(const CLI::Option* option, bool positional) const override {
    return absl::StrReplaceAll(Formatter::make_option_name(option, positional),
                               {{"{false}", ""}, {",", ", "}});
  }
};

// Last first, as CLI11 takes them. It would read the argument after "--flag=" as the flag's value.
std::vector<std::string> Arguments(int argc, const char* const* argv) {
  std::vector<std::string> arguments;
  for (int i = argc - 1; i > 0; --i) {
    std::string_view word = argv[i];
    if (word.starts_with("--") && word.find('=') == word.size() - 1) {
      arguments.emplace_back();
      word.remove_suffix(1);
    }
    arguments.emplace_back(word);
  }
  return arguments;
}

void Declare(const Flag& flag, CLI::App& app) {
  const Value& value = flag.value;
  const std::string help =
      Wrap(value.initial.empty() ? flag.help : Cat(flag.help, " [", value.initial, "]"));
  if (IsPositional(flag)) {
    app.add_option(flag.name, help)->required();
  } else if (value.arity == Value::Arity::kSwitch) {
    const std::string negation = value.initial == "on" ? Cat(",!--no-", flag.name) : "";
    app.add_flag(Cat("--", flag.name, negation), help)->group(flag.group);
  } else {
    app.add_option("--" + flag.name, help)->type_name(value.type)->group(flag.group)->take_all();
  }
}

void Declare(const Command& command, CLI::App& app) {
  app.footer(command.notes);
  app.require_subcommand(0, 1);
  if (command.run) {
    const std::string help = Wrap(
        "Lines of `flag = value`. Any flag can also be a variable, such as LONGLEAF_MAX_CONTEXT. "
        "Arguments come first, then variables, then the file");
    app.add_option("--config", help)->type_name("FILE");
  }
  for (const Flag& flag : command.flags) Declare(flag, app);
  for (const Command& child : command.subcommands) {
    Declare(child, *app.add_subcommand(child.name, child.summary)->group("Commands"));
  }
}

std::string VariableName(const std::string& flag) {
  return "LONGLEAF_" + absl::AsciiStrToUpper(absl::StrReplaceAll(flag, {{"-", "_"}}));
}

// What the arguments, or else the environment, say about a flag.
std::optional<Setting> Given(const std::string& flag, const CLI::App& app) {
  if (const CLI::Option* option = app.get_option("--" + flag); option->count() > 0) {
    return Setting{.values = option->results(), .source = "--" + flag};
  }
  const char* variable = std::getenv(VariableName(flag).c_str());
  if (variable == nullptr || *variable == '\0') return std::nullopt;
  return Setting{.values = {variable}, .source = VariableName(flag)};
}

bool HasFlag(const Command& command, const std::string& name) {
  return std::ranges::count(command.flags, name, &Flag::name) > 0 ||
         std::ranges::any_of(command.subcommands,
                             [&](const Command& child) { return HasFlag(child, name); });
}

// One file may serve several commands, so only a name that none of them has is an error.
absl::StatusOr<Config> LoadConfig(const Command& root, const CLI::App& app) {
  const std::optional<Setting> path = Given("config", app);
  if (!path) return Config();
  ASSIGN_OR_RETURN(Config config, ReadConfigFile(path->values.back()));
  for (const auto& [name, setting] : config) {
    if (!HasFlag(root, name)) return InvalidArgument(setting.source, " is not a flag; see --help");
  }
  return config;
}

absl::Status Apply(const Setting& setting, const Value& value) {
  for (const std::string& text : setting.values) {
    if (const absl::Status status = value.set(text); !status.ok()) {
      return InvalidArgument(setting.source, " ", status.message(), ", not \"", text.substr(0, 80),
                             "\"");
    }
  }
  return absl::OkStatus();
}

absl::Status SetFlags(const Command& root, const Command& command, const CLI::App& app) {
  ASSIGN_OR_RETURN(const Config config, LoadConfig(root, app));
  for (const Flag& flag : command.flags) {
    if (IsPositional(flag)) {
      RETURN_IF_ERROR(Apply({app.get_option(flag.name)->results(), flag.name}, flag.value));
    } else if (const std::optional<Setting> given = Given(flag.name, app)) {
      RETURN_IF_ERROR(Apply(*given, flag.value));
    } else if (const auto entry = config.find(flag.name); entry != config.end()) {
      if (entry->second.values.size() != 1 && flag.value.arity != Value::Arity::kMany) {
        return InvalidArgument(entry->second.source, " takes one value, not a list");
      }
      RETURN_IF_ERROR(Apply(entry->second, flag.value));
    }
  }
  return absl::OkStatus();
}

// The command that the arguments name, as far as they were parsed.
struct Chosen {
  const Command* command;
  const CLI::App* app;
  std::string words;
};

Chosen Choose(Chosen parent) {
  for (const Command& child : parent.command->subcommands) {
    if (const CLI::App* app = parent.app->get_subcommand(child.name); app->parsed()) {
      return Choose({&child, app, Cat(parent.words, " ", child.name)});
    }
  }
  return parent;
}

int Fail(const absl::Status& error, int exit_status) {
  PrintError(error);
  return exit_status;
}

}  // namespace

int RunCommandLine(const Command& root, int argc, const char* const* argv) {
  CLI::App app(root.summary, root.name);
  app.set_version_flag("--version", Cat(root.name, " ", LONGLEAF_VERSION));
  app.formatter(std::make_shared<HelpFormatter>());
  app.get_formatter()->column_width(kHelpIndent);
  Declare(root, app);
  try {
    app.parse(Arguments(argc, argv));
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    const std::string words = Choose({&root, &app, root.name}).words;
    return Fail(InvalidArgument(error.what(), "; see `", words, " --help`"), kMisused);
  }
  const Chosen chosen = Choose({&root, &app, root.name});
  if (!chosen.command->run) {
    std::cerr << app.help();
    return kMisused;
  }
  absl::Status status = SetFlags(root, *chosen.command, *chosen.app);
  if (!status.ok()) return Fail(status, kMisused);
  status = chosen.command->run();
  if (absl::IsCancelled(status)) return kInterrupted;
  return status.ok() ? 0 : Fail(status, kFailed);
}

void PrintError(const absl::Status& error) {
  std::string line(error.message());
  std::ranges::replace_if(line, absl::ascii_iscntrl, ' ');
  std::cerr << Cat("longleaf: ", line, "\n");
}

}  // namespace longleaf::cli
