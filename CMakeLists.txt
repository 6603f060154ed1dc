cmake_minimum_required(VERSION 3.18)
project(pdkv LANGUAGES CXX)

option(PDKV_TESTS "Build the C++ tests, with warnings as errors, instead of the extension" OFF)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "pdkv needs Linux: its data plane uses memfd, epoll and process_vm_readv")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)
# The quantiser must round a product before it adds to it, as a device's operators do.
add_compile_options(-ffp-contract=off)

add_library(dataplane STATIC
  csrc/sim/cma.cpp
  csrc/kernels/copy.cpp
  csrc/sim/plan.cpp
  csrc/sim/second_thread.cpp
  csrc/sim/server.cpp
  csrc/sim/shared_memory.cpp
  csrc/sim/shm.cpp
  csrc/sim/tcp.cpp
  csrc/sim/transport.cpp
  csrc/sim/wire.cpp)
target_include_directories(dataplane PUBLIC csrc)
target_link_libraries(dataplane PUBLIC Threads::Threads)
target_compile_options(dataplane PRIVATE -Wall -Wextra)
# As one unit it builds several times faster: most of the time goes on the standard headers.
set_target_properties(dataplane PROPERTIES
  CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

set(reader_sources
  csrc/pump/reader_calls.cpp
  csrc/pump/reader_frames.cpp
  csrc/pump/reader_memory.cpp
  csrc/pump/reader_waves.cpp)
set(supporting_sources
  csrc/driver/gate.cpp
  csrc/driver/sockets.cpp
  csrc/driver/zeromq.cpp
  csrc/pump/copier.cpp
  csrc/pump/device_conversions.cpp
  csrc/pump/device_copier.cpp
  csrc/pump/messages.cpp
  csrc/pump/quantiser.cpp
  csrc/pump/stream.cpp
  csrc/pump/torch.cpp)
add_library(pump STATIC csrc/pump/rank.cpp ${reader_sources} ${supporting_sources})
# Each state machine is a unit of its own, so that a change to one of them builds quickly.
set_source_files_properties(${reader_sources} PROPERTIES UNITY_GROUP reader)
set_source_files_properties(${supporting_sources} PROPERTIES UNITY_GROUP supporting)
target_link_libraries(pump PUBLIC dataplane ${CMAKE_DL_LIBS})
target_compile_options(pump PRIVATE -Wall -Wextra)
set_target_properties(pump PROPERTIES
  CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON UNITY_BUILD_MODE GROUP)

if(PDKV_TESTS)
  target_compile_options(dataplane PUBLIC -Wall -Wextra -Wshadow -Wconversion -Werror)
  add_subdirectory(tests/native)
else()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOMINSIZE
    csrc/bindings.cpp csrc/driver/bindings.cpp csrc/pump/bindings.cpp csrc/pump/copier_bindings.cpp)
  set_source_files_properties(csrc/bindings.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  set_target_properties(_native PROPERTIES UNITY_BUILD ON)
  target_link_libraries(_native PRIVATE pump)
  install(TARGETS _native LIBRARY DESTINATION pdkv)
endif()
