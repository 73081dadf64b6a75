#include "cli/commands.h"

int main(int argc, char** argv) { return longleaf::cli::Main(argc, argv); }
