// Lets the Python tests drive the tokenizer: `tokenizer_probe FOLDER` answers each line of standard
// input with one line.
//   encode ADD_SPECIAL HEX      gives ids
//   decode SKIP_SPECIAL IDS...  gives hex
//   time                        gives the seconds that the last load or encoding took
//   memory                      gives the resident bytes
#include <unistd.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "coordinator/text/tokenizer.h"

namespace {

int Fail(const absl::Status& status) {
  std::cerr << status.message() << '\n';
  return 1;
}

size_t ResidentBytes() {
  size_t total_pages = 0;
  size_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> total_pages >> resident_pages;
  return resident_pages * getpagesize();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return Fail(absl::InvalidArgumentError("usage: tokenizer_probe FOLDER"));
  std::ios::sync_with_stdio(false);
  absl::Time start = absl::Now();
  const auto tokenizer = longleaf::Tokenizer::Load(argv[1]);
  absl::Duration took = absl::Now() - start;
  if (!tokenizer.ok()) return Fail(tokenizer.status());

  for (std::string line; std::getline(std::cin, line); std::cout << '\n') {
    std::istringstream words(line);
    std::string command;
    bool flag = false;
    words >> command >> flag;
    if (command == "encode") {
      std::string hex;
      words >> hex;
      const std::string text = absl::HexStringToBytes(hex);
      start = absl::Now();
      const auto ids = tokenizer->Encode(text, flag);
      took = absl::Now() - start;
      if (!ids.ok()) return Fail(ids.status());
      std::cout << absl::StrJoin(*ids, " ");
    } else if (command == "decode") {
      const std::vector<int32_t> ids(std::istream_iterator<int32_t>(words), {});
      std::cout << absl::BytesToHexString(tokenizer->Decode(ids, flag));
    } else if (command == "time") {
      std::cout << absl::ToDoubleSeconds(took);
    } else if (command == "memory") {
      std::cout << ResidentBytes();
    }
  }
}
