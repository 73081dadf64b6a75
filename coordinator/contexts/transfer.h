// A context's file on its way to or from a client. No thread waits for the client: each piece is
// one task for the executor.
#pragma once

#include <functional>
#include <memory>

#include "coordinator/contexts/cache.h"

namespace longleaf {

// Blocks, and then calls back with the context and a group that has read it.
using ExportSource = std::function<void(Done<std::pair<ContextPtr, GroupPtr>>)>;

std::shared_ptr<Stream<v1::ContextBytes>> MakeExport(OperationPtr operation, FairExecutor& executor,
                                                     ExportSource source);

// What an import needs done. Each may block.
struct ImportSink {
  // Checks what has come so far, and gives the context a name and a salt of its own.
  std::function<absl::StatusOr<StoredContext>(const v1::ImportContextRequest& first,
                                              const internal::ContextHead& head, Tokens tokens)>
      draft;
  std::function<void(StoredContext draft, Done<v1::Context>)> create;
};

std::shared_ptr<Upload<v1::ImportContextRequest, v1::Context>> MakeImport(OperationPtr operation,
                                                                          FairExecutor& executor,
                                                                          Router& router,
                                                                          ImportSink sink);

}  // namespace longleaf
