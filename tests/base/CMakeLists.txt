longleaf_test(base_test SOURCES json_test.cc log_test.cc DEPS longleaf_base)
