// Package deploy has no code. Its tests check the systemd unit, the alert rules
// and the Grafana dashboard beside it, with the tools that read them.
package deploy
