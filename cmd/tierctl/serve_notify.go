package main

import (
	systemd "github.com/coreos/go-systemd/v22/daemon"

	"github.com/tierstore/tierstore/internal/monitor"
)

// notifySystemd reports a phase as sd_notify(3) does, if systemd asked to hear.
func notifySystemd(phase monitor.Phase) error {
	message := "STATUS=" + string(phase)
	switch phase {
	case monitor.Ready:
		message += "\n" + systemd.SdNotifyReady
	case monitor.Draining:
		message += "\n" + systemd.SdNotifyStopping
	}
	_, err := systemd.SdNotify(false, message)
	return err
}
