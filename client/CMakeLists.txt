add_subdirectory(ptcctl)
