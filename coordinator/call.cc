#include "coordinator/call.h"

#include <algorithm>
#include <utility>

#include "absl/strings/cord.h"

namespace longleaf {
namespace {

constexpr char kFieldPayload[] = "longleaf/field";
constexpr char kRetryPayload[] = "longleaf/retry";

void FoldChoice(v1::Choice& piece, v1::GenerateResponse& whole) {
  auto& choices = *whole.mutable_choices();
  const auto place = std::partition_point(choices.begin(), choices.end(), [&](const auto& choice) {
    return choice.index() < piece.index();
  });
  if (place == choices.end() || place->index() != piece.index()) {
    const auto offset = place - choices.begin();
    choices.Add(std::move(piece));
    std::rotate(choices.pointer_begin() + offset, choices.pointer_end() - 1, choices.pointer_end());
    return;
  }
  // MergeFrom appends lists but would replace strings.
  place->mutable_text()->append(piece.text());
  place->mutable_reasoning()->append(piece.reasoning());
  piece.clear_text();
  piece.clear_reasoning();
  place->MergeFrom(piece);
}

}  // namespace

void Fold(v1::GenerateResponse piece, v1::GenerateResponse& whole) {
  for (v1::Choice& choice : *piece.mutable_choices()) FoldChoice(choice, whole);
  piece.clear_choices();
  whole.MergeFrom(piece);
}

absl::Status WithField(absl::Status status, std::string_view field) {
  status.SetPayload(kFieldPayload, absl::Cord(AbslView(field)));
  return status;
}

std::string FieldOf(const absl::Status& status) {
  return std::string(status.GetPayload(kFieldPayload).value_or(absl::Cord()));
}

absl::Status WithRetryHint(absl::Status status, absl::Duration wait) {
  status.SetPayload(kRetryPayload, absl::Cord(absl::FormatDuration(wait)));
  return status;
}

std::optional<absl::Duration> RetryHintOf(const absl::Status& status) {
  const auto text = status.GetPayload(kRetryPayload);
  absl::Duration wait;
  if (!text || !absl::ParseDuration(std::string(*text), &wait)) return std::nullopt;
  return wait;
}

}  // namespace longleaf
