// Package text handles text from untrusted files: [Decode] and [NewReader] turn it
// into UTF-8, and [Safe] makes it safe to print.
package text
