add_subdirectory(catalog)
add_subdirectory(dataset)
