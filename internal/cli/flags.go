package cli

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/hostpath-csi/hostpath-csi/internal/backup/restic"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/server"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/disk"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// bindLayout adds the flags that say where a node's data is.
func bindLayout(f *pflag.FlagSet, layout *disk.Layout) {
	host, _ := os.Hostname()
	f.StringVar(&layout.NodeID, "node-id", host, "the node's `ID`, which is part of each volume's and must never change")
	f.Lookup("node-id").DefValue = "the host's name"
	f.StringVar(&layout.DataDir, "data-dir", server.DefaultDataDir(), "the `DIR` of the state, and the disk named default")
	f.Var((*namedDirs)(&layout.Disks), "disk", "one more disk, as `NAME=DIR`; repeatable")
	f.Var((*pools)(&layout.Pools), "pool", "a disk with instant snapshots, made in a file on another, as `NAME=SIZE[:DISK]`; it can grow but never shrink; repeatable")
	f.StringVar(&layout.IdentityFile, "identity-file", "", "a `FILE` off the data directory's disk that names the state, so that a disk which failed to mount is not taken for a new install")
}

// bindBackups adds the flags that say where backups go.
func bindBackups(f *pflag.FlagSet, cfg *restic.Config) {
	f.StringVar(&cfg.Location, "backup-repository", "", "the restic `REPOSITORY` for backups: a directory, s3:URL, sftp:HOST:PATH or any other that restic takes")
	f.StringVar(&cfg.PasswordFile, "backup-password-file", "", "the `FILE` of the repository's password")
	f.StringVar(&cfg.EnvFile, "backup-env-file", "", "a `FILE` of NAME=VALUE lines for restic, such as S3 credentials")
	f.StringArrayVar(&cfg.Options, "backup-option", nil, "one of restic's extended options, as `KEY=VALUE`, such as sftp.args=-i FILE; repeatable")
}

// repeatable is the type that pflag gives its own repeatable flags.
const repeatable = "stringArray"

type namedDirs []disk.NamedDir

func (n *namedDirs) Set(text string) error {
	name, dir, _ := strings.Cut(text, "=")
	if dir == "" || !ident.IsStaticName(name) {
		return errors.New("give NAME=DIR, with a name of 1 to 63 of a-z, 0-9 and -, that is not a UUID")
	}
	*n = append(*n, disk.NamedDir{Name: name, Dir: dir})
	return nil
}

func (*namedDirs) String() string { return "" }
func (*namedDirs) Type() string   { return repeatable }

type pools []disk.Pool

func (p *pools) Set(text string) error {
	name, rest, _ := strings.Cut(text, "=")
	sizeText, host, hasHost := strings.Cut(rest, ":")
	if sizeText == "" || !ident.IsStaticName(name) || hasHost && host == "" {
		return errors.New("give NAME=SIZE or NAME=SIZE:DISK, with a name of 1 to 63 of a-z, 0-9 and -, that is not a UUID")
	}
	bytes, err := volume.ParseSizeWithUnit(sizeText)
	if err != nil {
		return err
	}
	*p = append(*p, disk.Pool{Name: name, Bytes: bytes, Disk: host})
	return nil
}

func (*pools) String() string { return "" }
func (*pools) Type() string   { return repeatable }

type reserveFlag disk.Reserve

func (r *reserveFlag) Set(text string) error {
	if number, isShare := strings.CutSuffix(text, "%"); isShare || text == "0" {
		percent, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
		if err != nil || !(percent >= 0 && percent < 100) {
			return errors.New("give a percentage from 0 to below 100, such as 5%")
		}
		*r = reserveFlag{Fraction: percent / 100}
		return nil
	}
	bytes, err := volume.ParseSizeWithUnit(text)
	if err != nil {
		return fmt.Errorf("%w; or 10%% for a tenth of each disk", err)
	}
	*r = reserveFlag{Bytes: bytes}
	return nil
}

func (r *reserveFlag) String() string {
	if r.Bytes > 0 {
		return display.Size(r.Bytes).String()
	}
	return strconv.FormatFloat(r.Fraction*100, 'g', 4, 64) + "%"
}

func (*reserveFlag) Type() string { return "SIZE" }

// bandwidth is in bytes a second, or 0 for no limit.
type bandwidth int64

// leastBandwidth is below any link's. A smaller number was meant in another unit.
const leastBandwidth = 64 << 10

func (b *bandwidth) Set(text string) error {
	text = strings.TrimSpace(text)
	if strings.HasSuffix(text, "b/s") {
		return errors.New("give bytes a second, not bits, as in 50MB/s")
	}
	if text = strings.TrimSuffix(text, "/s"); text == "0" {
		*b = 0
		return nil
	}
	bytes, err := volume.ParseSize(text)
	if err != nil || bytes < leastBandwidth {
		return errors.New("give bytes a second, at least 64KiB, as in 50MiB; or 0 for no limit")
	}
	*b = bandwidth(bytes)
	return nil
}

func (b *bandwidth) String() string { return display.Size(*b).String() }
func (*bandwidth) Type() string     { return "SIZE" }

// acceptDaysAndWeeks has every duration flag of a command and its subcommands read its text as parameters do.
func acceptDaysAndWeeks(cmd *cobra.Command) {
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		if f.Value.Type() == "duration" {
			f.Value = durationFlag{f.Value}
		}
	})
	for _, sub := range cmd.Commands() {
		acceptDaysAndWeeks(sub)
	}
}

// durationFlag wraps pflag's own duration, which knows no unit above the hour.
type durationFlag struct{ pflag.Value }

func (d durationFlag) Set(text string) error {
	duration, err := volume.ParseDuration(text)
	if err != nil {
		return err
	}
	return d.Value.Set(duration.String())
}
