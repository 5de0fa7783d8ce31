package restic

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"sync/atomic"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// leastVersion is the first that keeps ACLs when it restores onto XFS what was on another filesystem.
const leastVersion = "0.18.0"

// accepted is the last program whose version was found to be enough.
var accepted atomic.Pointer[installed]

type installed struct {
	file    os.FileInfo
	version string
}

// Version returns restic's version, and an error if restic is missing or too old. It is cached until the program is replaced.
func (*Repository) Version(ctx context.Context) (string, error) {
	path, err := exec.LookPath(program)
	if err != nil {
		return "", errNoProgram
	}
	file, err := os.Stat(path)
	if err != nil {
		return "", errNoProgram
	}
	if last := accepted.Load(); last != nil && os.SameFile(last.file, file) && last.file.ModTime().Equal(file.ModTime()) {
		return last.version, nil
	}
	out, err := exec.CommandContext(ctx, path, "version").Output()
	if err != nil {
		return "", volume.ErrPrecondition.Errorf("\"restic version\" failed (%w): install it again", err)
	}
	version, err := checkVersion(string(out))
	if err == nil {
		accepted.Store(&installed{file, version})
	}
	return version, err
}

func checkVersion(output string) (string, error) {
	var version string
	if _, err := fmt.Sscanf(output, "restic %s", &version); err != nil {
		return "", volume.ErrPrecondition.Errorf("\"restic version\" says %.60q: install restic %s or later", output, leastVersion)
	}
	if isBefore(version, leastVersion) {
		return version, volume.ErrPrecondition.Errorf("restic %.20s is too old: install %s or later", version, leastVersion)
	}
	return version, nil
}

// isBefore compares two versions by their numbers.
func isBefore(version, other string) bool {
	numbers := func(text string) []int {
		var major, minor, patch int
		_, _ = fmt.Sscanf(text, "%d.%d.%d", &major, &minor, &patch) // What is no number counts as 0.
		return []int{major, minor, patch}
	}
	return slices.Compare(numbers(version), numbers(other)) < 0
}
