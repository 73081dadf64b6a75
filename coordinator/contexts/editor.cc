#include "coordinator/contexts/editor.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "coordinator/access.h"
#include "coordinator/job.h"
#include "coordinator/limits.h"

namespace longleaf {
namespace {

constexpr int64_t kMaxTtlSeconds = int64_t{100} * 365 * 24 * 3600;

absl::StatusOr<ContextId> IdOf(const Operation& operation, const std::string& name,
                               std::string_view field = "name") {
  if (name.empty() || name.size() > kMaxNameBytes ||
      std::ranges::any_of(name, absl::ascii_iscntrl)) {
    return InvalidField(field, "a context's name has 1 to ", kMaxNameBytes,
                        " bytes and no control characters");
  }
  return ContextId{operation.owner(), name};
}

template <class Request>
std::optional<int64_t> TtlOf(const Request& request) {
  return request.has_ttl_seconds() ? std::optional(request.ttl_seconds()) : std::nullopt;
}

}  // namespace

absl::StatusOr<StoredContext> ContextEditor::Read(const Operation& operation,
                                                  const std::string& name,
                                                  std::string_view field) const {
  ASSIGN_OR_RETURN(const ContextId id, IdOf(operation, name, field));
  absl::StatusOr<StoredContext> context = store_.Read(id);
  if (absl::IsNotFound(context.status())) return WithField(context.status(), field);
  return context;
}

absl::StatusOr<StoredContext> ContextEditor::Use(const Operation& operation,
                                                 const std::string& name, std::string_view field) {
  ASSIGN_OR_RETURN(StoredContext context, Read(operation, name, field));
  store_.Touch(context.id());
  context.used = absl::Now();
  return context;
}

absl::StatusOr<StoredContext> ContextEditor::Blank(const Operation& operation,
                                                   const std::string& name,
                                                   std::optional<int64_t> ttl_seconds,
                                                   std::string_view field) const {
  RETURN_IF_ERROR(IdOf(operation, name, field).status());
  const int64_t ttl =
      ttl_seconds.value_or(absl::ToInt64Seconds(services_.options.contexts.default_ttl));
  if (ttl < 0 || ttl > kMaxTtlSeconds) {
    return InvalidField("ttl_seconds", "must be from 0, for never, to ", kMaxTtlSeconds);
  }
  StoredContext context{.owner = operation.owner()};
  context.head.set_name(name);
  context.head.set_ttl_seconds(ttl);
  context.head.set_cache_salt(CacheSalt(operation.caller().tenant));
  return context;
}

absl::StatusOr<Tokens> ContextEditor::Encode(Content content, const Tokens& before) const {
  content.awaits_reply = false;
  ASSIGN_OR_RETURN(Prompt prompt, services_.prompter.Encode(content, before));
  RETURN_IF_ERROR(
      CheckFits(before.size() + prompt.tokens.size(), services_.router, content.field()));
  return std::move(prompt.tokens);
}

absl::StatusOr<ContextEditor::Edit> ContextEditor::Apply(const Operation& operation,
                                                         const v1::CreateContextRequest& request) {
  ASSIGN_OR_RETURN(StoredContext context, Blank(operation, request.name(), TtlOf(request)));
  ASSIGN_OR_RETURN(context.tokens, Encode(Content::Of(request), {}));
  ASSIGN_OR_RETURN(context, store_.Create(std::move(context)));
  return Edit{std::move(context)};
}

absl::StatusOr<ContextEditor::Edit> ContextEditor::Apply(const Operation& operation,
                                                         const v1::AppendContextRequest& request) {
  ASSIGN_OR_RETURN(const StoredContext seen, Use(operation, request.name()));
  RETURN_IF_ERROR(CheckLength(seen, ExpectedLength(request)));
  // Tokenizing can take seconds, so it is done under the lock only if another change came first.
  ASSIGN_OR_RETURN(Tokens added, Encode(Content::Of(request), seen.tokens));
  if (added.empty()) return Edit{seen};
  const auto append = [&](StoredContext& context) -> absl::Status {
    if (context.head.revision() != seen.head.revision()) {
      RETURN_IF_ERROR(CheckLength(context, ExpectedLength(request)));
      ASSIGN_OR_RETURN(added, Encode(Content::Of(request), context.tokens));
    }
    context.tokens.insert(context.tokens.end(), added.begin(), added.end());
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(StoredContext after, store_.Change(seen.id(), append));
  return Edit{std::move(after)};
}

absl::StatusOr<ContextEditor::Edit> ContextEditor::Apply(
    const Operation& operation, const v1::TruncateContextRequest& request) {
  if (!request.has_length()) return InvalidField("length", "say how many tokens to keep");
  return Cut(operation, request.name(), ExpectedLength(request), request.length(), std::nullopt);
}

absl::StatusOr<ContextEditor::Edit> ContextEditor::Apply(const Operation& operation,
                                                         const v1::EraseContextRequest& request) {
  return Cut(operation, request.name(), ExpectedLength(request), request.begin(), request.end());
}

absl::StatusOr<ContextEditor::Edit> ContextEditor::Cut(const Operation& operation,
                                                       const std::string& name,
                                                       std::optional<int> expected_length,
                                                       int begin, std::optional<int> end) {
  ASSIGN_OR_RETURN(const ContextId id, IdOf(operation, name));
  Edit edit;
  const auto cut = [&](StoredContext& context) -> absl::Status {
    RETURN_IF_ERROR(CheckLength(context, expected_length));
    const int length = context.head.length();
    const int last = end.value_or(length);
    if (begin < 0 || begin > length) {
      return InvalidField(end ? "begin" : "length", "must be from 0 to the length, ", length);
    }
    if (last < begin || last > length) {
      return InvalidField("end", "must be from ", begin, " to the length, ", length);
    }
    edit.replaced = context;
    context.tokens.erase(context.tokens.begin() + begin, context.tokens.begin() + last);
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(edit.after, store_.Change(id, cut));
  return edit;
}

absl::StatusOr<StoredContext> ContextEditor::Fork(const Operation& operation,
                                                  const v1::ForkContextRequest& request) {
  ASSIGN_OR_RETURN(StoredContext parent, Use(operation, request.name()));
  RETURN_IF_ERROR(CheckLength(parent, ExpectedLength(request)));
  const int64_t ttl = TtlOf(request).value_or(parent.head.ttl_seconds());
  ASSIGN_OR_RETURN(StoredContext fork, Blank(operation, request.new_name(), ttl, "new_name"));
  fork.head.set_cache_salt(parent.head.cache_salt());
  fork.tokens = std::move(parent.tokens);
  fork.saved_bytes = parent.saved_bytes;
  const ContextId parent_id = parent.id();
  return store_.Create(std::move(fork), &parent_id);
}

absl::StatusOr<StoredContext> ContextEditor::Delete(const Operation& operation,
                                                    const v1::DeleteContextRequest& request) {
  ASSIGN_OR_RETURN(const ContextId id, IdOf(operation, request.name()));
  return store_.Remove(id, ExpectedLength(request));
}

absl::StatusOr<StoredContext> ContextEditor::Replace(const StoredContext& grown) {
  return store_.Change(grown.id(), [&](StoredContext& context) {
    if (context.head.revision() != grown.head.revision()) {
      return absl::AbortedError("the context changed meanwhile, so the answer was not kept");
    }
    context.tokens = grown.tokens;
    return absl::OkStatus();
  });
}

absl::StatusOr<StoredContext> ContextEditor::Draft(const Operation& operation,
                                                   const v1::ImportContextRequest& request,
                                                   const internal::ContextHead& head,
                                                   Tokens tokens) const {
  ASSIGN_OR_RETURN(StoredContext context, Blank(operation, request.name(), TtlOf(request)));
  if (head.tokenizer_fingerprint() != services_.prompter.tokenizer().Fingerprint()) {
    return absl::FailedPreconditionError("the file was made with another model's tokenizer");
  }
  RETURN_IF_ERROR(services_.prompter.CheckIds(tokens, "data"));
  RETURN_IF_ERROR(CheckFits(tokens.size(), services_.router, "data"));
  context.head.set_cache_salt(PrivateCacheSalt());
  context.tokens = std::move(tokens);
  RETURN_IF_ERROR(store_.CheckNew(context));
  return context;
}

}  // namespace longleaf
