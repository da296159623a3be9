// Package remote opens checkpoints that live at an origin, and reads their
// files through the cache folder.
//
// [Open] pins a [Model] and reads its headers. Each [File] is cut into pieces,
// and each piece is an entry of the cache that is fetched once for all processes
// and is open only while it is read. So any piece may be evicted or damaged at
// any time, and is then fetched again. If the folder cannot take a piece, reads
// go straight to the origin.
//
// [OpenPath] takes a local path as well.
package remote
