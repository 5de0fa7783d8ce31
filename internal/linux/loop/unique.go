package loop

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// A container is given a raw device as a node with its number, which stays valid for as long as the container
// runs and cannot be seen from outside. So a number that a workload has had is never used again until a reboot.
//
// These numbers count up from firstUnique. The kernel keeps the count for all drivers on the machine: the highest
// device of the range exists and has not been given out, and whoever adds the next one may take it. The others
// are removed once they are detached, or "losetup --find" would offer them to other programs.
const firstUnique = 10000

// pickUnique names a device whose number no workload has had.
func pickUnique() (string, error) {
	for range maxAttempts {
		indexes, err := existing()
		if err != nil {
			return "", err
		}
		highest := slices.Max(append(indexes, firstUnique-1))
		switch err := control(unix.LOOP_CTL_ADD, highest+1); {
		case err == nil && highest >= firstUnique && !discardsDisabled(nameOf(highest)):
			return nameOf(highest), nil
		case errors.Is(err, unix.EINVAL):
			return "", fmt.Errorf("the kernel has no %s, and lower numbers may still be known to containers: reboot, with loop.max_part below 64", nameOf(highest+1))
		case err != nil && !errors.Is(err, unix.EEXIST):
			return "", fmt.Errorf("add %s: %w", nameOf(highest+1), err)
		}
	}
	return "", errors.New("other programs keep taking each new device: try again")
}

// retired holds the devices below the range that an earlier release gave to workloads. The lock claiming guards it.
var retired = map[string]bool{}

// Retire is Detach for a device that a workload may know by its number.
func (d *Device) Retire() error {
	if index, _ := indexOf(d.name); index < firstUnique {
		claiming.Lock()
		retired[d.name] = true
		claiming.Unlock()
	}
	return d.Detach()
}

// RemoveRetired removes the unique devices that are detached. It reports false if one is still open, as udev
// has it for a moment after each change.
func RemoveRetired() (done bool) {
	claiming.Lock()
	defer claiming.Unlock()
	indexes, _ := existing()
	highest := slices.Max(append(indexes, 0))
	done = true
	for _, index := range indexes {
		if index < firstUnique || index == highest || bound(nameOf(index)) {
			continue
		}
		if err := control(unix.LOOP_CTL_REMOVE, index); errors.Is(err, unix.EBUSY) {
			done = false
		} else if err == nil {
			_ = os.Remove("/dev/" + nameOf(index)) // The kernel removes only its own node, and not one in a container.
		}
	}
	return done
}
