#include "base/json.h"

#include <gmock/gmock.h>

#include <fstream>

namespace longleaf {
namespace {

using ::testing::HasSubstr;

TEST(Json, ReadsALoneSurrogateAsTheReplacementCharacter) {
  EXPECT_EQ(*ParseJson(R"(["\ud83c", "\uDF32\ud83c\ud83c\udf32\udf32", "\ud83c\n", "\\ud83c"])"),
            Json({"\uFFFD", "\uFFFD\uFFFD🌲\uFFFD", "\uFFFD\n", "\\ud83c"}));
  EXPECT_FALSE(ParseJson(R"("\ud83)").ok());
}

TEST(Json, AgreesWithTheLibrarysParser) {
  const char* text = R"({"b":[1,-2,3.5,null,true,{}],"a":{"x":[[]],"y":"é"},"b":[{"k":0},7]})";
  EXPECT_EQ(ParseJson(text)->dump(), Json::parse(text).dump());
}

TEST(Json, RefusesDeepNesting) {
  EXPECT_THAT(ParseJson(std::string(100000, '[')).status().ToString(), HasSubstr("nested"));
}

TEST(Json, NamesThePlaceOfAnError) {
  EXPECT_THAT(ParseJson("{\n\"a\": tru}").status().ToString(), HasSubstr("line 2"));
}

TEST(Json, ReadsAFileSavedOnWindows) {
  const std::string path = ::testing::TempDir() + "saved on windows.json";
  std::ofstream(path) << "\xEF\xBB\xBF{\r\n\"a\": 1\r\n}\r\n";
  EXPECT_EQ(ReadJsonFile(path)->at("a"), 1);
}

}  // namespace
}  // namespace longleaf
