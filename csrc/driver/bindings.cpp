// The control sockets and the gate in pdkv._native. pdkv/_native.pyi documents the calls.
#include "driver/gate.h"
#include "pump/handles.h"

namespace pdkv {

void bind_sockets(nb::module_& m) {
  using Self = const SocketsHandle&;
  using Router = std::pair<u64, int>;
  nb::class_<SocketsHandle>(m, "Sockets")
      .def(nb::new_([](const char* path, Router server, Router client, int epoll) {
        return SocketsHandle{
            unwrap(Sockets::open(unwrap(ZeroMQ::in(path)), {pointer(server.first), server.second},
                                 {pointer(client.first), client.second}, epoll))};
      }))
      .def_prop_ro("bell", [](Self self) { return self.sockets->bell(); })
      .def("dial",
           [](Self self, const std::string& address, const std::string& name,
              const std::vector<std::pair<int, nb::bytes>>& given) {
             std::vector<std::pair<int, std::string>> options;
             for (const auto& [option, value] : given)
               options.emplace_back(option, string_of(value));
             check(self.sockets->dial(address, name, options));
           })
      .def("hang_up",
           [](Self self, const std::string& address) { check(self.sockets->hang_up(address)); })
      .def("request",
           [](Self self, std::string address, const nb::bytes& frame) {
             check(self.sockets->send(Sockets::kClient, {std::move(address), string_of(frame)}));
           })
      .def("reply",
           [](Self self, const nb::bytes& sender, const nb::bytes& frame) {
             check(self.sockets->send(Sockets::kServer, {string_of(sender), string_of(frame)}));
           })
      .def("requests",
           [](Self self, bool unchecked) {
             nb::list found;
             for (const Frame& each : self.sockets->receive(Sockets::kServer, unchecked)) {
               found.append(nb::make_tuple(bytes_of(each.peer), each.host, bytes_of(each.bytes)));
             }
             return found;
           })
      .def("replies",
           [](Self self, bool unchecked) {
             return frames_of(self.sockets->receive(Sockets::kClient, unchecked));
           })
      .def("wait",
           [](Self self, int longest) {
             WithoutGil released;
             return self.sockets->wait(std::chrono::milliseconds(longest));
           })
      .def("close", [](Self self) { self.sockets->close(); });

  // A Gate needs no lock, since its methods keep the GIL.
  nb::class_<Gate>(m, "Gate")
      .def(nb::new_([](const std::string& host, uint16_t port) {
        return unwrap(without_gil([&] { return Gate::at(host, port); }));
      }))
      .def("admit",
           [](Gate& self, const std::vector<std::string>& hosts) { check(self.admit(hosts)); })
      .def("let_go", &Gate::let_go);
}

}  // namespace pdkv
