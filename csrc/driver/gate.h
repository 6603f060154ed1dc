// A gate in front of a TCP port that a library of this process listens on.
//
// It is a socket filter on the library's own listening socket, so no address changes and no byte
// passes through us. A host that is not admitted gets no answer at all. A connection keeps the
// filter with which it was accepted, so it goes on working when its host is no longer admitted.
#pragma once

#include <string>
#include <vector>

#include "kernels/system.h"

namespace pdkv {

class Gate {
 public:
  // Admits nobody, and ends the connections that the port has accepted so far.
  static Result<Gate> at(const std::string& host, uint16_t port);

  // Admits just these IPv4 addresses from now on. If it fails, the earlier list still holds.
  Failure admit(const std::vector<std::string>& hosts);

  // Closes our duplicate of the socket, which would keep the port open after the library has closed
  // its own. The filter stays as it is.
  void let_go() { listener_ = Fd(); }

 private:
  Fd listener_;  // a duplicate of the library's descriptor
};

}  // namespace pdkv
