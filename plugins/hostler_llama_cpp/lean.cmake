# For CMAKE_TOOLCHAIN_FILE. llama-cpp-python forces llama.cpp's "common" library on, which takes
# two fifths of the build and which Python never loads. A plain variable wins over its cached one.
set(LLAMA_BUILD_COMMON OFF)
