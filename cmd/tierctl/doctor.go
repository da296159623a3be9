package main

import (
	"errors"
	"fmt"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/cmd/tierctl/internal/doctor"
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
			dev, err := flags.openDevice()
			if err != nil && (!flags.automatic() || errors.As(err, new(usageError))) {
				return err
			} // else the checks say what is wrong with the GPU
			r.Checks, err = doctor.Examine(cmd.Context(), dev, folder)
			if dev != nil {
				r.Device, err = dev.Info().Name, errors.Join(err, dev.Close())
			}
			if err != nil {
				return err
			}
			return con.print(r)
		},
	}
	flags.defineDevice(cmd, "whose link to check: auto, cuda:N, sim or none (default auto)")
	return cmd
}

type doctorReport struct {
	Device string         `json:"device"`
	Folder string         `json:"folder"`
	Checks []doctor.Check `json:"checks"`
}

func (r doctorReport) render(p *page) {
	if r.Device == "sim" {
		p.linef("Device   sim (simulated in host memory: its timings are not a GPU's)")
	} else {
		p.linef("Device   %s", r.Device)
	}
	p.linef("Folder   %s", r.Folder)
	var rows [][]string
	for _, c := range r.Checks {
		rows = append(rows, []string{string(c.Status), c.Name, c.Detail})
		if c.Remedy != "" {
			rows = append(rows, []string{"", "", "Remedy: " + c.Remedy})
		}
	}
	p.table("lll", rows)
}
