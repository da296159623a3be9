package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/cmd/tierctl/internal/forecast"
	"github.com/tierstore/tierstore/internal/cuda"
	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/probe"
	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// gpuGranule is the step in which NVIDIA's GPUs give memory.
const gpuGranule = 2 << 20

type planFlags struct {
	storeFlags
	link, disk int64
	measure    bool
	experts    int
	variant    variantFlag
}

func planCommand(con *console) *cobra.Command {
	var f planFlags
	cmd := &cobra.Command{
		Use:   "plan PATH",
		Short: "Predict what lives where and what a pass moves, from headers alone",
		Long: `Plan runs the store's own policy without moving a byte. It gives the least VRAM
that works, what would live where, the bytes that a steady pass moves, and the
most passes a second. With --vram in bytes it needs no GPU. The components of a
diffusers pipeline are planned together, under the same budgets.`,
		Example: "  tierctl plan /models/llama --vram 8GiB --ram 16GiB --link 25GB/s --disk 3GB/s",
		Args:    onePath,
		RunE: func(cmd *cobra.Command, args []string) error {
			r, err := f.plan(cmd.Context(), con, args[0])
			if err != nil {
				return err
			}
			return con.print(r)
		},
	}
	f.defineDevices(cmd, "auto (a GPU if there is one or --vram is given, else none), cuda:N, sim, none, a list, or all (default auto)")
	define(cmd, &f.vram, settings.ParseBudget, "vram SIZE", "each device's VRAM budget, such as 20GiB, or 50% of the device (default 4/5 of what is free)")
	define(cmd, &f.ram, settings.ParseBudget, "ram SIZE", "RAM budget, such as 48GiB, or 50% of the tightest limit (default half of what is free)")
	define(cmd, &f.link, parseRate, "link RATE", "speed of the link from RAM to the GPU, such as 25GB/s")
	define(cmd, &f.disk, parseRate, "disk RATE", "speed of the disk, such as 3GB/s")
	define(cmd, &f.simLink, parseRate, "sim-link RATE", "speed of the sim device's link, which stands for --link")
	define(cmd, &f.experts, parseCount, "experts-per-token K", "make a pass one token that picks K experts a layer, uniformly (default every group)")
	f.definePack(cmd, "plan for packed weights")
	f.defineSchedule(cmd)
	f.variant.define(cmd)
	cmd.Flags().BoolVar(&f.measure, "measure", false, "measure the speeds that are not given")
	return cmd
}

func (f *planFlags) plan(ctx context.Context, con *console, path string) (*planReport, error) {
	r := &planReport{Speeds: forecast.Speeds{Link: float64(cmp.Or(f.link, f.simLink)), Disk: float64(f.disk)}}
	device, err := f.target(con, r)
	if err != nil {
		return nil, err
	}
	pipeline, err := f.findPipeline(ctx, con, path)
	if err != nil {
		return nil, err
	}
	var models forecast.Models
	var files []string
	for _, path := range modelPaths(pipeline, path) {
		m, err := f.forecast(ctx, path, device)
		if err != nil {
			return nil, err
		}
		defer m.Close()
		con.warn(m.Warnings...)
		models, files = append(models, m), append(files, m.Files...)
		r.Model, r.Bytes, r.groups = m.Name, r.Bytes+m.Bytes, r.groups+m.Groups()
	}
	if pipeline != nil {
		r.Model = pipeline.Name
	}
	r.mixture = models.Experts() > 0
	switch {
	case f.experts > 0 && !r.mixture:
		con.warn("--experts-per-token has no effect on a model without routed experts")
	case f.experts > models.Experts():
		return nil, fmt.Errorf("%s has %s a layer, too few to pick %d; lower --experts-per-token", r.Model, count(models.Experts(), "expert"), f.experts)
	default:
		r.ExpertsPerToken = f.experts
	}

	predict := r.predictLeases
	if f.schedule {
		predict = r.predictSchedule
	}
	scenario := forecast.Scenario{VRAM: r.smallest().VRAM, RAM: r.RAM, ExpertsPerToken: r.ExpertsPerToken}
	each, err := predict(ctx, models, scenario)
	if err != nil {
		return nil, err
	}
	r.tightest = each[slices.Index(r.each(), r.smallest())]
	for i, d := range r.several {
		r.Devices = append(r.Devices, devicePlan{d, each[i].Uploaded, each[i].Placement})
	}
	if pipeline != nil {
		if err := r.planComponents(ctx, pipeline, models, scenario); err != nil {
			return nil, err
		}
	}
	if f.measure {
		f.measureSpeeds(ctx, con, r, files)
	}
	r.findLimit()
	return r, ctx.Err()
}

// predictLeases fills in the forecast and the budgets worth knowing, and returns each device's forecast. So does predictSchedule.
func (r *planReport) predictLeases(ctx context.Context, models forecast.Models, s forecast.Scenario) (each []*forecast.Forecast, err error) {
	r.Least, r.Resident = models.LeastBudget(), models.ResidentBudget()
	if err := r.checkLeast(r.Least); err != nil {
		return nil, err
	}
	if r.Forecast, each, err = models.Together(ctx, s, r.vramBudgets()); err != nil {
		return nil, err
	}
	r.QuietRAM, err = models.QuietRAM(ctx, s)
	return each, err
}

func (r *planReport) predictSchedule(ctx context.Context, models forecast.Models, s forecast.Scenario) (each []*forecast.Forecast, err error) {
	scheduled, err := models[0].Schedule() // a pipeline has been refused
	if err != nil {
		return nil, err
	}
	if r.Forecast, each, err = scheduled.Together(ctx, s, r.vramBudgets()); err != nil {
		return nil, explainRefusal(err)
	}
	r.Least, r.Resident, r.QuietRAM = scheduled.LeastBudget(s.RAM), scheduled.ResidentBudget(s.RAM), r.LeastRAM
	return each, nil
}

// target returns the kind of device to plan for, and puts in r the devices and budgets that a store would take.
//
// Given VRAM in bytes, it leaves the GPU alone: there may be none, and its context would take memory.
func (f *planFlags) target(con *console, r *planReport) (device vram.Info, err error) {
	flags := f.storeFlags
	flags.pack = false // only the budgets are wanted of this store
	onPaper := flags.vram.Bytes > 0 && !settings.IsSim(f.device) && f.device != "none"
	if onPaper {
		flags.device, flags.vram = "none", size.Size{}
	}
	devices, err := flags.openDevices()
	if errors.Is(err, vram.ErrNoDevice) {
		return device, fmt.Errorf("%w; to plan for a GPU that is not here, give --vram in bytes", err)
	} else if err != nil {
		return device, err
	}
	defer func() { err = errors.Join(err, settings.CloseDevices(devices)) }()
	dev := devices[0]
	if device = dev.Info(); device.Host && f.automatic() && f.vram.Percent > 0 {
		con.warn(settings.DeviceWarnings(dev)...)
		return device, fmt.Errorf("there is no GPU to take %s of; give --vram in bytes, such as 24GiB", f.vram)
	}
	err = flags.withStoreOn(con, devices, func(store *tiered.Store) error {
		r.setup = setupOf(store)
		return nil
	})
	if err != nil || !onPaper {
		return device, err
	}
	return f.imagine(con, r)
}

// imagine puts in r GPUs of the given budget, which need not be there.
func (f *planFlags) imagine(con *console, r *planReport) (vram.Info, error) {
	names, err := settings.DeviceNames(f.device)
	if err != nil {
		return vram.Info{}, err
	}
	for i, name := range names {
		if names[i] = fullName(name); name == "" || name == "auto" {
			names[i] = "cuda:0"
		}
	}
	labels := settings.Numbered(names)
	r.Device, r.DeviceModel, r.VRAM = strings.Join(labels, ","), "any GPU of that budget", 0
	if _, err := cuda.Load(cuda.Library); err != nil {
		r.Absent, r.DeviceModel = true, "there is no GPU here, so this plans for one"
		if errors.Is(err, cuda.ErrBroken) {
			con.warn(err.Error())
		}
	}
	for _, label := range labels {
		if r.VRAM += f.vram.Bytes; len(labels) > 1 {
			r.several = append(r.several, deviceSetup{label, r.DeviceModel, f.vram.Bytes})
		}
	}
	return vram.Info{Name: names[0], Model: r.DeviceModel, Granule: gpuGranule}, nil
}

// measureSpeeds fills in the speeds that were not given. One that cannot be measured costs only a warning.
func (f *planFlags) measureSpeeds(ctx context.Context, con *console, r *planReport, files []string) {
	var err error
	switch {
	case r.Link > 0 || r.Device == "none":
	case r.Absent:
		con.warn("there is no GPU whose link could be measured; give --link")
	default:
		if r.Link, err = measureLink(repetition.ReplaceAllString(r.smallest().Device, "")); err != nil {
			con.warn(fmt.Sprintf("cannot measure the link: %v; give --link", err))
		}
	}
	if r.Disk == 0 && origin.IsURL(files[0]) {
		con.warn("a remote model has no file by which to measure the disk; give --disk")
	} else if r.Disk == 0 {
		if r.Disk, err = probe.DiskSpeed(ctx, files); err != nil && ctx.Err() == nil {
			con.warn(fmt.Sprintf("cannot measure the disk: %v; give --disk", err))
		}
	}
}

func measureLink(device string) (float64, error) {
	dev, err := vram.Open(device)
	if err != nil {
		return 0, err
	}
	speed, err := probe.LinkSpeed(dev)
	return speed, errors.Join(err, dev.Close())
}
