package control

import "fmt"

const helloMethod = "hello"

// Versions is the range of protocol versions that one end speaks.
type Versions struct {
	Min int `json:"min_version"`
	Max int `json:"max_version"`
}

type welcome struct {
	Version int `json:"version"`
}

func (v Versions) String() string {
	if v.Min == v.Max {
		return fmt.Sprintf("version %d", v.Min)
	}
	return fmt.Sprintf("versions %d to %d", v.Min, v.Max)
}

// settle returns the newest version that both speak.
func settle(server, client Versions) (int, error) {
	version := min(server.Max, client.Max)
	if version >= max(server.Min, client.Min) {
		return version, nil
	}
	older := "client"
	if server.Max < client.Min {
		older = "server"
	}
	return 0, fmt.Errorf("%w: the server speaks %v and the client %v; upgrade the %s", ErrVersion, server, client, older)
}
