longleaf_library(longleaf_draft
  SOURCES model_drafter.cc shape_chooser.cc step_costs.cc suffix_drafter.cc suffix_index.cc tree_shape.cc
  DEPS longleaf_grammar longleaf_rank)
