#pragma once

#include <functional>
#include <memory>
#include <string>

#include "coordinator/call.h"
#include "coordinator/http/dialect.h"
#include "coordinator/http/exchange.h"

namespace longleaf {

using AnswerStream = Stream<v1::GenerateResponse>;

// Starts a stream for each of the completion's prompts and answers the exchange from them, whole or
// as events. Returns at once. A stream is read only as fast as the client takes its events, and all
// are cancelled when one fails or the client leaves.
void Relay(Completion completion, ErrorShape error_shape, const std::string& request_id,
           std::shared_ptr<HttpExchange> exchange,
           const std::function<std::shared_ptr<AnswerStream>(v1::GenerateRequest)>& start);

}  // namespace longleaf
