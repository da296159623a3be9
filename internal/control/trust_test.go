package control

import (
	"os"
	"testing"
)

// A container often mounts the socket at another path than the server's.
func TestAGroupsSocketInvitesAtAnyPath(t *testing.T) {
	group := os.Getegid()
	for _, service := range []Service{{}, {Group: &group}} {
		path := tempSocket(t)
		noError(t, os.Rename(serve(t, service), path))
		if got, want := connect(t, path, Dialer{}).invited(), service.Group != nil; got != want {
			t.Errorf("invited is %t, want %t", got, want)
		}
	}
}
