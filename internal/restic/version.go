package restic

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const (
	// leastVersion is the first with an exit code for each failure that matters here.
	leastVersion = "0.17.1"
	// FullVersion is the first that can keep ACLs when it restores onto XFS what was on another filesystem.
	FullVersion = "0.18.0"
)

// Version returns restic's, and an error if it is missing or too old.
func Version(ctx context.Context) (string, error) {
	out, err := exec.CommandContext(ctx, program, "version").Output()
	if errors.Is(err, exec.ErrNotFound) {
		return "", errNoProgram
	} else if err != nil {
		return "", volume.ErrPrecondition.Errorf("\"restic version\" failed (%w): install it again", err)
	}
	return checkVersion(string(out))
}

func checkVersion(output string) (string, error) {
	var version string
	if _, err := fmt.Sscanf(output, "restic %s", &version); err != nil {
		return "", volume.ErrPrecondition.Errorf("\"restic version\" says %.60q: install restic %s or later", output, FullVersion)
	}
	if IsBefore(version, leastVersion) {
		return version, volume.ErrPrecondition.Errorf("restic %.20s is too old: install %s or later", version, leastVersion)
	}
	return version, nil
}

// IsBefore compares two versions by their numbers.
func IsBefore(version, other string) bool {
	numbers := func(text string) []int {
		var major, minor, patch int
		_, _ = fmt.Sscanf(text, "%d.%d.%d", &major, &minor, &patch) // What is no number counts as 0.
		return []int{major, minor, patch}
	}
	return slices.Compare(numbers(version), numbers(other)) < 0
}
