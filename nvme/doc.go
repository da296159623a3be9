// Package nvme is the disk tier: it copies byte ranges of a file into the
// caller's memory by the fastest path that is safe for each range.
//
//   - What the page cache holds is copied from a mapping of the file. With
//     cores to spare, long ranges of it go through pread.
//   - What it does not hold is read with O_DIRECT, straight into the
//     destination, whatever its alignment.
//   - Small or strided ranges that are not cached, and files that refuse the
//     other two paths, go through pread.
//
// A [File] starts no goroutine. Speed comes from calling [File.Read] from many
// goroutines, with about 2 MiB a call.
//
// A file can change under its reader. The mapping never leaves this package
// and a fault in it is recovered, so truncation cannot kill the process. Every
// Read ends by checking that the file is still the one that was opened, and
// returns [ErrChanged] if not. A file that is deleted, or replaced by a rename,
// goes on serving its original bytes.
//
// A [Cache] is a folder of files that are made once and read many times, under
// a size limit and shared between processes. A [Draft] becomes an [Entry] all
// at once, and an Entry checks every byte that it reads.
package nvme
