package main

import (
	"cmp"
	"runtime"
	"runtime/debug"
)

// version, if set with -ldflags "-X main.version=v1.2.3", replaces the one that Go recorded.
var version string

type versionReport struct {
	Version  string `json:"version"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

func currentVersion() versionReport {
	var recorded string
	if build, ok := debug.ReadBuildInfo(); ok {
		recorded = build.Main.Version
	}
	return versionReport{cmp.Or(version, recorded, "(devel)"), runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH}
}

func (r versionReport) render(p *page) {
	p.linef("tierctl %s, %s, %s", r.Version, r.Go, r.Platform)
}
