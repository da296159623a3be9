package main

import (
	"errors"
	"net"
	"os"
	"time"

	"github.com/tierstore/tierstore/internal/monitor"
)

// notifySystemd reports a phase as sd_notify(3) does, if systemd asked to hear.
func notifySystemd(phase monitor.Phase) error {
	socket := os.Getenv("NOTIFY_SOCKET")
	if socket == "" {
		return nil
	}
	message := "STATUS=" + string(phase)
	switch phase {
	case monitor.Ready:
		message += "\nREADY=1"
	case monitor.Draining:
		message += "\nSTOPPING=1"
	}
	conn, err := net.Dial("unixgram", socket)
	if err != nil {
		return err
	}
	if err = conn.SetDeadline(time.Now().Add(time.Second)); err == nil {
		_, err = conn.Write([]byte(message))
	}
	return errors.Join(err, conn.Close())
}
