// Package top draws a store's status for a terminal: how full its tiers are,
// what moves between them, and where each model's groups live.
//
// [Run] keeps a screen up to date, and [Print] writes one frame as plain text.
// Both lay a frame out as lines of styled text, with no terminal involved, and
// nothing in a frame is told by colour alone.
package top
