package main

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/cmd/tierctl/internal/doctor"
	"github.com/tierstore/tierstore/internal/settings"
)

func doctorCommand(con *console) *cobra.Command {
	var flags storeFlags
	cmd := &cobra.Command{
		Use:   "doctor [FOLDER]",
		Short: "Check the driver, the link, memory and the disk",
		Long: `Doctor checks what a store needs of this machine, and gives a remedy beside each
shortfall. FOLDER is where models are kept, by default the current folder. If it
holds none to read, doctor writes a test file there and removes it.`,
		Example: "  tierctl doctor /models",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) > 1 {
				return fmt.Errorf("doctor takes at most one FOLDER, but got %d", len(args))
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			folder, err := filepath.Abs(filepath.Join(args...))
			if err != nil {
				return err
			}
			r := doctorReport{Device: "none", Folder: folder}
			devices, err := flags.openDevices()
			if err != nil && (!flags.automatic() || errors.As(err, new(usageError))) {
				return err
			} // else the checks say what is wrong with the GPU
			r.Checks, err = doctor.Examine(cmd.Context(), devices, folder)
			if len(devices) > 0 {
				r.Device = strings.Join(settings.Labels(devices), ",")
				err = errors.Join(err, settings.CloseDevices(devices))
			}
			if err != nil {
				return err
			}
			return con.print(r)
		},
	}
	flags.defineDevices(cmd, "whose link to check: auto, cuda:N, sim, none, a list, or all (default auto)")
	return cmd
}

type doctorReport struct {
	Device string         `json:"device"`
	Folder string         `json:"folder"`
	Checks []doctor.Check `json:"checks"`
}

func (r doctorReport) render(p *page) {
	if settings.IsSim(r.Device) {
		p.linef("Device   %s (%s)", r.Device, simNote)
	} else {
		p.linef("Device   %s", r.Device)
	}
	p.linef("Folder   %s", r.Folder)
	var rows [][]string
	for _, c := range r.Checks {
		rows = append(rows, []string{string(c.Status), strings.TrimSpace(c.Name + " " + c.Device), c.Detail})
		if c.Remedy != "" {
			rows = append(rows, []string{"", "", "Remedy: " + c.Remedy})
		}
	}
	p.table("lll", rows)
}
