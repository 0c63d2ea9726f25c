// SQLite makes a system call for each page of 4 KiB, which in a sandboxed container takes several
// times as long as the copy. This layer makes one for many neighbouring pages of a database.
#pragma once

namespace vecreduce::store {

// The name of a VFS for connections that keep their lock. A write reaches the file by the next
// sync, and a failure to write may be reported by any call until then, which fails the same
// transaction.
const char* BatchedIoVfs();

}  // namespace vecreduce::store
