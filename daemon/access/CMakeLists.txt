add_library(ptc_access STATIC roles.cc token.cc unix_user.cc)
target_link_libraries(ptc_access PUBLIC ptc_absl)
