package loop

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// firstThick is where the devices for thick images start. Barring discards spoils a device for later
	// users, and other programs are given the lowest free one.
	firstThick = 1000
	// mostLosses bounds the contest with other processes for a free device.
	mostLosses = 1000
)

// claiming keeps this process's callers from all going for the same free device.
var claiming sync.Mutex

func nameOf(index int) string { return "loop" + strconv.Itoa(index) }

// claim configures a free device and returns it open for writing. It does not ask LOOP_CTL_GET_FREE, which
// would offer the same device for ever, even one whose discards are barred or that someone holds exclusively.
func claim(config *unix.LoopConfig, thick bool) (*Device, error) {
	claiming.Lock()
	defer claiming.Unlock()
	lost := map[string]bool{}
	for {
		name, err := pick(thick, lost)
		if err != nil {
			return nil, err
		}
		d, err := open(name, os.O_RDWR)
		if err == nil {
			if err = unix.IoctlLoopConfigure(d.fd(), config); err == nil {
				return d, nil
			}
			_ = d.Close()
		}
		lost[name] = true
		if taken := gone(err) || errors.Is(err, unix.EBUSY) || errors.Is(err, unix.EINTR); !taken || len(lost) == mostLosses {
			return nil, fmt.Errorf("configure %s: %w", name, err)
		}
	}
}

// pick names a device that suits and was free a moment ago, adding one if there is none.
func pick(thick bool, lost map[string]bool) (string, error) {
	entries, err := os.ReadDir(sysBlock)
	if err != nil {
		return "", err
	}
	exists := map[int]bool{}
	for _, entry := range entries {
		name := entry.Name()
		index, err := strconv.Atoi(strings.TrimPrefix(name, "loop"))
		if err != nil {
			continue
		}
		exists[index] = true
		if lost[name] || bound(name) {
			continue
		}
		if thick && index >= firstThick || !thick && !discardsBarred(name) {
			return name, nil
		}
	}
	control, err := openControl()
	if err != nil {
		return "", err
	}
	defer func() { _ = control.Close() }()
	index := 0
	if thick {
		index = firstThick
	}
	for ; ; index++ {
		if exists[index] {
			continue
		}
		switch err := unix.IoctlSetInt(int(control.Fd()), unix.LOOP_CTL_ADD, index); {
		case err == nil:
			return nameOf(index), nil
		case !errors.Is(err, unix.EEXIST):
			return "", fmt.Errorf("add %s: %w", nameOf(index), err)
		}
	}
}
