// Package origintest has servers on loopback for tests of remote models: a
// stand-in for the hub, and a proxy that slows and breaks any HTTP origin.
package origintest
