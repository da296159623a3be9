// Package control carries calls, notices and file descriptors between processes
// over a Unix socket. It knows nothing of what they mean: a [Server] is given a
// table of methods, and a [Client] names them. docs/reference/protocol.md has the format.
//
// Each call runs on a goroutine of its own, so a slow one holds up no other, and
// ends early if its caller cancels or dies. Notices get no answer. They are
// handled one at a time, before anything that was sent after them.
//
// Sending a file lends it for the length of the send. A received one is closed
// when its handler returns, unless that has called [Message.TakeFiles].
//
// No peer can make the other end wait for long or hold much: see [Limits].
package control
