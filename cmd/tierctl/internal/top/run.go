package top

import (
	"context"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/clipperhouse/displaywidth"
	"github.com/gdamore/tcell/v3"
	"github.com/gdamore/tcell/v3/color"

	"github.com/tierstore/tierstore/tiered"
)

// Options says what [Run] watches, and how.
type Options struct {
	// Fetch asks for the status. It is called again after an error, one call at a time.
	Fetch    func(context.Context) (tiered.Status, error)
	Interval time.Duration // between an answer and the next Fetch
	ASCII    bool          // draw with no other character
}

// Open takes over the terminal, until the screen's Fini.
func Open(colour bool) (tcell.Screen, error) {
	// Without this, a locale such as ISO-8859-1 is an error.
	tcell.SetEncodingFallback(tcell.EncodingFallbackASCII)
	// Plain keys are enough, so spare the wait for a terminal that answers no query.
	options := []tcell.TerminfoScreenOption{tcell.OptNegotiation(false)}
	if !colour {
		options = append(options, tcell.OptColors(0))
	}
	screen, err := tcell.NewTerminfoScreen(options...)
	if err != nil {
		return nil, err
	}
	return screen, screen.Init()
}

// Run shows first, and then a new status at each interval, until the user quits or ctx ends.
// While Fetch fails, the last status stays on the screen with the error.
func Run(ctx context.Context, screen tcell.Screen, first tiered.Status, o Options) error {
	ctx, cancel := context.WithCancel(ctx)
	answers := make(chan answer)
	var poller sync.WaitGroup
	poller.Go(func() { poll(ctx, o, answers) })
	defer poller.Wait()
	defer cancel()

	v := newView(first, o.ASCII)
	for {
		v.draw(screen)
		next := answers
		if v.paused {
			next = nil
		}
		select {
		case <-ctx.Done():
			return nil
		case a := <-next:
			if a.err != nil {
				v.err = a.err
			} else {
				v.update(a.status, o.Interval)
			}
		case event := <-screen.EventQ():
			switch event := event.(type) {
			case *tcell.EventError:
				return fmt.Errorf("reading the terminal: %w", event)
			case *tcell.EventResize:
				screen.Sync()
			case *tcell.EventKey:
				if quit := v.press(event, screen); quit {
					return nil
				}
			}
		}
	}
}

type answer struct {
	status tiered.Status
	err    error
}

// poll fetches beside the event loop, so that a slow server cannot hold up a key.
func poll(ctx context.Context, o Options, answers chan<- answer) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(o.Interval):
		}
		status, err := o.Fetch(ctx)
		select {
		case <-ctx.Done():
			return
		case answers <- answer{status, err}:
		}
	}
}

func (v *view) press(event *tcell.EventKey, screen tcell.Screen) (quit bool) {
	switch key, typed := event.Key(), event.Str(); {
	case key == tcell.KeyCtrlC, key == tcell.KeyEscape, typed == "q":
		return true
	case key == tcell.KeyCtrlL:
		screen.Sync()
	case key == tcell.KeyDown, typed == "j":
		v.scroll++
	case key == tcell.KeyUp, typed == "k":
		v.scroll--
	case key == tcell.KeyPgDn, typed == " ":
		v.scroll += v.page
	case key == tcell.KeyPgUp, typed == "b":
		v.scroll -= v.page
	case key == tcell.KeyHome, typed == "g":
		v.scroll = 0
	case key == tcell.KeyEnd, typed == "G":
		v.scroll = math.MaxInt
	case typed == "p":
		v.paused = !v.paused
	}
	return false
}

func (v *view) draw(screen tcell.Screen) {
	v.width, v.height = screen.Size()
	monochrome := screen.Colors() == 0
	screen.Clear()
	for y, row := range v.frame() {
		x := 0
		for _, s := range row {
			if monochrome { // or tcell would show the darker colours in reverse video
				s.style = s.style.Foreground(color.Default)
			}
			screen.PutStrStyled(x, y, s.text, s.style)
			x += displaywidth.String(s.text)
		}
	}
	screen.Show()
}
