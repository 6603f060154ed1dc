foreach(name copy_test transport_test wire_test)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE dataplane)
endforeach()
target_sources(wire_test PRIVATE wire_fuzz.cpp)
# It is also built for aarch64, where the rest of the pump would only take time.
target_sources(copy_test PRIVATE
  ../../csrc/pump/copier.cpp ../../csrc/pump/quantiser.cpp ../../csrc/pump/stream.cpp)

foreach(name device_copier_test pump_test running_test sharing_test stream_test)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE pump)
endforeach()
# The pump looks up torch's and ZeroMQ's functions by name, and these two have fakes of them.
set_target_properties(device_copier_test running_test PROPERTIES ENABLE_EXPORTS ON)
