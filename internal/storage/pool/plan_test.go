package pool

import (
	"fmt"
	"strings"
	"testing"

	"github.com/google/uuid"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/filesystem"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const mib = volume.MiB

func says(err error, words string) bool {
	return (err == nil) == (words == "") && strings.Contains(fmt.Sprint(err), words)
}

func TestDecide(t *testing.T) {
	ours := uuid.New()
	file := func(length, filesystemBytes int64, change func(*Found)) Found {
		f := Found{HasFile: true, Length: length * mib, Allocated: length * mib, Superblock: filesystem.Superblock{UUID: ours, Bytes: filesystemBytes * mib}}
		if change != nil {
			change(&f)
		}
		return f
	}
	for name, c := range map[string]struct {
		found           Found
		existed         bool
		plan            Plan
		absent, refusal string
	}{
		"never made":                    {plan: Plan{Make: true, Takes: 400 * mib}},
		"half made":                     {found: Found{Allocated: 100 * mib}, plan: Plan{Make: true, Takes: 400 * mib, Holds: 100 * mib}},
		"missing, known to the state":   {existed: true, absent: "is missing: bring it back"},
		"missing, with a trace":         {found: Found{Traced: true}, absent: "is missing: bring it back"},
		"missing, and still mounted":    {found: Found{Mounted: true}, absent: "still mounted"},
		"given up":                      {found: Found{Traced: true, DeclaredLost: true}, existed: true, plan: Plan{Make: true, Takes: 400 * mib}},
		"given up, but still mounted":   {found: Found{DeclaredLost: true, Mounted: true}, absent: "still mounted"},
		"given up, but back":            {found: file(400, 400, func(f *Found) { f.DeclaredLost = true })},
		"given up, but only damaged":    {found: file(400, 0, func(f *Found) { f.DeclaredLost, f.Unreadable = true, filesystem.ErrNoSuperblock }), absent: "superblock"},
		"whole, and unknown":            {found: file(400, 400, nil)},
		"cut short":                     {found: file(350, 400, nil), absent: "cut short"},
		"cut short, and to be smaller":  {found: file(500, 600, nil), absent: "cut short"},
		"another state's":               {found: file(400, 400, func(f *Found) { f.Superblock.UUID = uuid.New() }), refusal: "another state"},
		"to be smaller":                 {found: file(1024, 1024, nil)},
		"to be smaller than its growth": {found: file(500, 400, nil)},
		"to grow":                       {found: file(300, 300, nil), plan: Plan{Takes: 100 * mib}},
		"to grow, and half allocated":   {found: file(300, 300, func(f *Found) { f.Allocated += 30 * mib }), plan: Plan{Takes: 100 * mib, Holds: 30 * mib}},
		"to grow, with holes":           {found: file(300, 300, func(f *Found) { f.Allocated = mib }), plan: Plan{Takes: 100 * mib}},
		"longer than its filesystem":    {found: file(400, 300, nil)},
		"behind a link":                 {found: Found{Linked: true}, refusal: "remove the link"},
	} {
		plan, err := Pool{"fast", "/disk"}.Decide(c.found, Want{Bytes: 400 * mib, State: ours.String(), Existed: c.existed})
		absent := plan.Absent
		if plan.Absent = nil; plan != c.plan || !says(absent, c.absent) || !says(err, c.refusal) {
			t.Errorf("%s: the plan is %+v, absent for %v, refused for %v", name, plan, absent, err)
		}
	}
}

func TestCheckSize(t *testing.T) {
	for _, c := range []struct {
		asked, want int64
		refusal     string
	}{
		{300 * mib, 300 * mib, ""},
		{300*mib + 1, 301 * mib, ""},
		{300*mib - 1, 0, "300MiB or more"},
		{-1, 0, "300MiB or more"},
		{1<<63 - 1, 0, "larger than any disk"},
	} {
		if got, err := CheckSize("fast", c.asked); got != c.want || !says(err, c.refusal) {
			t.Errorf("%d bytes become %d, %v", c.asked, got, err)
		}
	}
}
