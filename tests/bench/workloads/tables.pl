use strict;
my $total = 0;
for my $round (1 .. 12) {
    my %table = map { ("key-$round-$_" => [split /,/, "a,b,$_"]) } 1 .. 40000;
    $total += @$_ for values %table;
}
print "$total\n";
